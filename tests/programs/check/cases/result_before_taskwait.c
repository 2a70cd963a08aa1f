// Mistake: the host reads the result of a nowait region before any taskwait.
// exit: 23
// says: "missing wait" "`r`"
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  double *r = calloc(1000, 8);
#pragma omp target nowait map(tofrom : r[0:1000])
  for (int i = 0; i < 1000; i++) r[i] += 1;
  printf("%g\n", r[5]); // <- here
#pragma omp taskwait
}
