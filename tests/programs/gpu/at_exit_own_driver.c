// A driver that the program has started itself shuts down before the older exit handlers. They can still unmap and free.
// says: "late handler read 8" "early handler done"
// never-says: "error"
// clang: 19
#include "gpu.h"

static int data[4] = {7};
static void *block;

static void early(void) {
#pragma omp target exit data map(delete : data)
  omp_target_free(block, 0);
  fputs("early handler done\n", stderr);
}

static void late(void) {
  int seen = 0;
#pragma omp target map(from : seen)
  seen = data[0] + ON_GPU;
  fprintf(stderr, "late handler read %d\n", seen);
}

int main(void) {
  atexit(early);
  CHECK(CUDA(cuInit, 0) == 0);
#pragma omp target enter data map(to : data)
  block = omp_target_alloc(64 << 20, 0);
  atexit(late);
  return 0;
}
