// Mistake: one region's result is not copied back, and the next region is given the old values.
// says: "lost result" "with `map(tofrom: middle[0:n])`"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  int n = 3000;
  double *middle = calloc(n, sizeof *middle), sum = 0;
#pragma omp target map(to : middle[0:n]) // <- here
  for (int i = 0; i < n; i++) middle[i] += i;
#pragma omp target map(to : middle[0:n]) map(sum)
  for (int i = 0; i < n; i++) sum += middle[i]; // <- here
  printf("%g\n", sum);
}
