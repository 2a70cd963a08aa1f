// The update exists but is `nowait` and not waited for: the report must point at it, not advise adding another.
// exit: 23
// never-says: "add `target update from"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(void) {
  int n = 512, token = 0;
  double *edge = calloc(n, 8), sum = 0;
#pragma omp target data map(to : edge[0:n])
  {
#pragma omp target
    for (int i = 0; i < n; i++) edge[i] = 1;
#pragma omp target depend(inout : token) nowait
    usleep(500000);
#pragma omp target update from(edge[0:n]) depend(inout : token) nowait // <- here
    for (int i = 0; i < n; i++) sum += edge[i];
#pragma omp taskwait
  }
  printf("%g\n", sum);
  return 0;
}
