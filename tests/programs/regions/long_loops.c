// Loops whose counter is close to wrapping run each iteration once.
#include "../check.h"
#include <limits.h>

#define COUNT(type, n, ...) \
  { \
    volatile type length = n; \
    type end = length; \
    long count = 0; \
    _Pragma(#__VA_ARGS__) for (type i = 0; i < end; i++) count++; \
    CHECK(count == end); \
  }
#define TEAMS(type, n, ...) COUNT(type, n, omp target teams distribute parallel for reduction(+ : count) __VA_ARGS__)

int main(void) {
  TEAMS(int, 1200000000, num_teams(64))
  TEAMS(int, INT_MAX, num_teams(3) dist_schedule(static, 100000000))
  TEAMS(int, INT_MAX, num_teams(1) num_threads(3) schedule(static, 100000000))
  TEAMS(unsigned, UINT_MAX, num_teams(2) num_threads(3) schedule(dynamic, 1000000000))
  TEAMS(int, 100, schedule(simd : static, 1))
  TEAMS(int, 100, num_threads(3) schedule(simd : static, 1))
  COUNT(unsigned, UINT_MAX, omp target parallel for reduction(+ : count) num_threads(3) schedule(simd : static, 8))
}
