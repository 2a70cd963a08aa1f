// Correct with a GPU-aware MPI: device addresses from use_device_ptr go to MPI, and the checker runs the program to
// its end.
// flags: -I/usr/include/x86_64-linux-gnu/mpi
// link-flags: -lmpi
// env: OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_ess_singleton_isolated=1
// never-says: "swapped devices"
// says: "no findings"
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  double *out = calloc(64, 8), *in = calloc(64, 8);
#pragma omp target data map(alloc : out[0 : 64]) map(from : in[0 : 64])
  {
#pragma omp target
    for (int i = 0; i < 64; i++) out[i] = i;
#pragma omp target data use_device_ptr(out, in)
    MPI_Sendrecv(out, 64, MPI_DOUBLE, 0, 0, in, 64, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
  }
  MPI_Finalize();
  return in[63] != 63;
}
