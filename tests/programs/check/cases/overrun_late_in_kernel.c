// Mistake: the last row of a small triangular product reads one element past the section, after 45,000 good reads.
// says: "reads past the end of `x`"
// exit: 23
#include <stdlib.h>
int main(int argc, char **argv) {
  int n = 300 + argc;
  double *x = calloc(n + 1, 8), *y = calloc(n, 8);
#pragma omp target map(to : x[0:n]) map(from : y[0:n])
  for (int i = 0; i < n; i++) {
    double sum = 0;
    for (int j = 0; j <= i + 1; j++) sum += x[j] * j; // <- here
    y[i] = sum;
  }
}
