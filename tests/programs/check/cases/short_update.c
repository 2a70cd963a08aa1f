// An update that is too short is the defect, so the report names its line.
// exit: 23
// says: "at offset 1024" "replace `from(edge[0:n / 4])` with `from(edge[0:n])`"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  int n = 512;
  double *edge = calloc(n, 8), sum = 0;
#pragma omp target data map(to : edge[0:n])
  {
#pragma omp target
    for (int i = 0; i < n; i++) edge[i] = 1;
#pragma omp target update from(edge[0:n / 4]) // <- here
    for (int i = 0; i < n; i++) sum += edge[i];
  }
  printf("%g\n", sum);
  return 0;
}
