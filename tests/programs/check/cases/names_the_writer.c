// A stale read names the kernel that wrote the bytes, not only a later one that merely read them.
// exit: 23
#include <stdio.h>
int main(void) {
  static double u[4096];
  double norm = 0;
#pragma omp target data map(to : u)
  {
#pragma omp target // <- here
    for (int i = 0; i < 4096; i++) u[i] = i + 1; // <- here
#pragma omp target map(tofrom : norm)
    for (int i = 0; i < 4096; i++) norm += u[i];
    printf("%g %g\n", norm, ((volatile double *)u)[2000]);
  }
}
