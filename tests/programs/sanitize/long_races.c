// The search stops for a variable that has raced, and only for that one.
// sanitize: thread
// only: clang
// exit: 66
#include "runs.h"
#include <unistd.h>

// run: scalar
// finds: "use `sum`"
static void scalar(void) {
  enum { N = 1 << 20 };
  double sum = 0, *values = calloc(N, sizeof *values);
  // Looking into each of these races would take minutes.
  alarm(30);
#pragma omp target data map(to : values[0 : N])
  for (int round = 0; round < 30; round++)
#pragma omp target teams distribute parallel for map(tofrom : sum)
    for (int i = 0; i < N; i++) sum += values[i]; // <- here
}

// run: next_block
// finds: "a block from `omp_target_alloc`"
static void next_block(void) {
  int *first = omp_target_alloc(4000, 0);
#pragma omp target teams distribute is_device_ptr(first)
  for (int i = 0; i < 999; i++) first[i] = first[i + 1] + 1; // <- here
  usleep(1100000);
  omp_target_free(first, 0);
  int *second = omp_target_alloc(4000, 0);
  CHECK(second != first);
#pragma omp target teams distribute is_device_ptr(second)
  for (int i = 0; i < 999; i++) second[i] = second[i + 1] + 2; // <- here
}

RUNS(RUN(scalar), RUN(next_block))
