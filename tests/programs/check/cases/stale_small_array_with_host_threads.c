// Stale partial sums are reported also when the host has threads and the processor has no protection keys.
// env: FERRY_CHECK_KEYS=off OMP_NUM_THREADS=2
// exit: 23
// says: "stale on host"
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  int boxes = 26 + argc;
  double *partial = calloc(boxes, sizeof *partial), *total = calloc(1, sizeof *total);
#pragma omp parallel for
  for (int b = 0; b < boxes; b++) partial[b] = 0;
#pragma omp target teams distribute map(to : partial[0:boxes])
  for (int b = 0; b < boxes; b++) partial[b] += b + 1;
  *(volatile double *)total = 0;
  for (int b = 0; b < boxes; b++) *total += partial[b];
  printf("%g\n", *total);
  return 0;
}
