// A first port in OpenACC, with periodic output.
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  int n = 2048 << argc;
  double *heat = calloc(n, sizeof *heat), *next = calloc(n, sizeof *next);
  for (int step = 0; step < 60; step++) {
#pragma acc parallel loop copyin(heat[0:n]) copy(next[0:n])
    for (int i = 1; i < n - 1; i++) next[i] = 0.49 * (heat[i - 1] + heat[i + 1]) + 1;
#pragma acc parallel loop copyin(next[0:n]) copy(heat[0:n])
    for (int i = 1; i < n - 1; i++) heat[i] = next[i];
    if (step % 20 == 0) printf("%a\n", heat[9]);
  }
  printf("%a %a\n", heat[9], next[9]);
}
