// An MPI job whose rank 1 does three times the work. It runs for argv[1] steps, or for ever; argv[2] makes it abort.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
  static double field[1024];
  int rank, steps = atoi(argv[1]);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  alarm(120);
  for (int step = 0; step != steps; step++) {
    for (int part = 0; part < (rank == 1 ? 3 : 1); part++) {
#pragma omp target map(field)
      field[0]++;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (step == 0 && rank == 0) printf("%d\n", getpid()), fflush(stdout);
  }
  if (argc > 2 && rank == 1) MPI_Abort(MPI_COMM_WORLD, 5);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}
