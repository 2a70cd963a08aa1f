// Mistake: a kernel's private array is larger than its thread's stack. The report says so, and blames no mapping.
// exit: 23
// says: "stack"
// never-says: "unmapped pointer"
#include <stdio.h>

int main(void) {
  double sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
  for (int i = 0; i < 4; i++) {
    volatile double scratch[40000000];
    for (int j = 0; j < 40000000; j += 256) scratch[j] = i;
    sum += scratch[0];
  }
  printf("%g\n", sum);
  return 0;
}
