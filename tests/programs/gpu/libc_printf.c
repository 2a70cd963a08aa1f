// A kernel that prints only on a path that it never takes runs, with LLVM's GPU C library too.
// clang: 19
// never-says: "odd"
#include "libc.h"

int main(int argc, char **argv) {
  int total = 0, never = argc > 50;
#pragma omp target teams distribute parallel for reduction(+ : total)
  for (int i = 0; i < 100; i++) {
    if (never) printf("element %d looks odd\n", i);
    total += i * ON_GPU;
  }
  CHECK(total == 4950);
  return 0;
}
