// Built twice, as a program and as its library. One DEFINES a variable and a function, and the other's kernel uses them.
#include "../check.h"

#pragma omp declare target
extern int level;
int twice_the_level(void);
#pragma omp end declare target

int kernel_reads(void);
void check(void);

#ifdef DEFINES
#pragma omp declare target
int level = 1;
int twice_the_level(void) { return 2 * level; }
#pragma omp end declare target

void check(void) {
  level = 7;
#pragma omp target update to(level)
  level = 99;
  CHECK(kernel_reads() == 1407 && level == 99);
#pragma omp target update from(level)
  CHECK(level == 8);
}
#else
int kernel_reads(void) {
  int seen;
#pragma omp target map(from : seen)
  seen = 100 * twice_the_level(), seen += level++;
  return seen;
}
#endif

#ifndef PLUGIN
int main(void) { check(); }
#endif
