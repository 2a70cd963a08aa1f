// Programs that only look wasteful, or less so than they might.
#include "scenarios.h"

// The same bytes go each time, but the device no longer has them.
SCENARIO(reset_by_update) {
#pragma omp target data map(alloc : a[0:N])
  for (int step = 0; step < 40; step++) {
#pragma omp target update to(a[0:N])
#pragma omp target map(sum)
    sum += a[N - 1]++;
  }
}

SCENARIO(reset_by_mapping) {
  EACH_STEP
#pragma omp target map(to : a[0:N]) map(sum) // finds: a[0:N] | repeated allocation | add `target update to(a[0:N])`
  sum += a[N - 1]++;
}

SCENARIO(restored_by_download) {
#pragma omp target data map(to : a[0:N])
  EACH_STEP {
#pragma omp target map(sum)
    sum += a[1];
    a[1] = -1;
#pragma omp target update from(a[0:N])
  }
}

SCENARIO(equal_arrays_and_devices) {
  memcpy(b, a, BYTES);
  for (int device = 0; device < 2; device++)
#pragma omp target device(device) map(to : a[0:N], b[0:N]) map(sum)
    sum += a[1] + b[1];
}

SCENARIO(streamed_in_chunks) {
  memset(a, 0, BYTES);
  for (int first = 0; first < N; first += N / 8)
#pragma omp target map(a[first:N / 8])
    a[first]++;
}

SCENARIO(reached_through_pointers) {
  struct { int *cells; } grid = {a};
#pragma omp target enter data map(to : grid, grid.cells[0:N])
#pragma omp target enter data map(to : b[0:N])
  size_t hidden;
#pragma omp target data use_device_ptr(b)
  hidden = (size_t)b;
#pragma omp target map(grid, sum)
  sum = grid.cells[1] + ((int *)hidden)[1];
  assert(sum == 3);
}

int global[N];
#pragma omp declare target enter(global)
#pragma omp declare target
static int from_global(void) { return global[1]; }
#pragma omp end declare target

SCENARIO(declared_global) {
  global[1] = 4;
#pragma omp target update to(global)
#pragma omp target map(sum)
  sum = from_global();
  global[1] = 5;
#pragma omp target update to(global) // finds: global | unused transfer | remove this
  assert(sum == 4);
}

SCENARIO(threads_share_data) {
#pragma omp target data map(to : a[0:N])
#pragma omp parallel num_threads(4)
  {
    int own[N] = {0};
#pragma omp target data map(own)
    EACH_STEP
#pragma omp target map(own)
    own[1] += a[1];
    assert(own[1] == STEPS);
  }
}

// A kernel stores the address, and those that use it later do not name the array.
SCENARIO(reached_through_a_stored_address) {
  struct { int *cells; } grid;
#pragma omp target enter data map(alloc : grid, a[0:N])
#pragma omp target map(grid)
  grid.cells = a;
  EACH_STEP {
    a[1] = step / 2;
#pragma omp target update to(a[0:N])
#pragma omp target map(grid, sum)
    sum += grid.cells[1]++;
  }
  assert(sum == 6);
}

// The first step's update repeats the mapping's copy, and no kernel follows the last step's.
SCENARIO(first_and_last_steps) {
#pragma omp target data map(to : a[0:N], b[0:N])
  EACH_STEP {
#pragma omp target update to(a[0:N])
#pragma omp target map(sum)
    sum += a[1] + b[1];
    a[1]++, b[1]++;
#pragma omp target update to(b[0:N])
  }
}
