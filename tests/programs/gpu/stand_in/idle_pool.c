// Leaves the pool with memory that it does not use, and then launches again.
#include "../gpu.h"

int main(void) {
  static char large[4 << 20], small[3000];
  int launches = 0;
  void *odd = omp_target_alloc(20000, 0);
#pragma omp target map(launches, large, small)
  launches += ON_GPU + large[0] + small[0];
#pragma omp target map(launches)
  launches += ON_GPU;
  omp_target_free(odd, 0);
  CHECK(launches == 2);
  fputs("right\n", stderr);
}
