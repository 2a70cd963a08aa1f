// Two MPI ranks exchange what their kernels have computed. With an argument, they send it without fetching it first.
#include <assert.h>
#include <mpi.h>
#include <stdlib.h>

int main(int count, char **words) {
  // Open MPI would let the receiver read so large a message from the sender's memory.
  int n = 100000, rank, wrong = count > 1;
  double *mine = calloc(n, sizeof *mine), *theirs = calloc(n, sizeof *theirs);
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp target data map(to : mine[0:n])
  {
#pragma omp target
    mine[n / 2] = 1 + rank;
#pragma omp target update from(mine[0:n]) if (!wrong)
    MPI_Sendrecv(mine, n, MPI_DOUBLE, !rank, 0, theirs, n, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  assert(wrong || theirs[n / 2] == 1 + !rank);
  return MPI_Finalize();
}
