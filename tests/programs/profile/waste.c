// Ways to waste transfers, each beside the result of following the advice. The scenarios check their own results, so
// advice that breaks the program fails too.
#include "scenarios.h"

SCENARIO(duplicate) {
  EACH_STEP
#pragma omp target map(to : a[0:N]) map(sum) // finds: a[0:N] | duplicate transfer, repeated allocation | data map(to: a[0:N])
  sum += a[1];
  assert(sum == STEPS);
}

SCENARIO(duplicate_mended) {
#pragma omp target data map(to : a[0:N])
  EACH_STEP
#pragma omp target map(to : a[0:N]) map(sum)
  sum += a[1];
  assert(sum == STEPS);
}

SCENARIO(zeros_under_two_names) {
  int *zeros = memset(a, 0, BYTES);
  EACH_STEP {
#pragma omp target map(to : a[0:N]) map(sum) // finds: a[0:N] | duplicate transfer, repeated allocation | data map(to: a[0:N])
    sum += a[1];
#pragma omp target map(to : zeros[0:N]) map(sum) // finds: zeros[0:N] | duplicate transfer, repeated allocation | data map(to: zeros
    sum += zeros[2];
  }
}

SCENARIO(needless_update) {
#pragma omp target data map(to : a[0:N])
  EACH_STEP {
#pragma omp target update to(a[0:N]) // finds: a[0:N] | duplicate transfer | remove this `target update to(a[0:N])`
#pragma omp target map(sum)
    sum += a[1];
  }
  assert(sum == STEPS);
}

SCENARIO(needless_always) {
#pragma omp target data map(to : a[0:N])
  EACH_STEP
#pragma omp target map(always, to : a[0:N]) map(sum) // finds: a[0:N] | duplicate transfer | drop `always`
  sum += a[1];
}

SCENARIO(needless_download) {
#pragma omp target data map(to : a[0:N], b[0:N])
  EACH_STEP {
#pragma omp target
    b[1] += a[1];
#pragma omp target update from(a[0:N], b[0:N]) // finds: a[0:N] | duplicate transfer | update from(a[0:N])
  }
}

SCENARIO(round_trip) {
  EACH_STEP
#pragma omp target map(a[0:N]) // finds: a[0:N] | round trip, repeated allocation | data map(tofrom: a[0:N])
  a[1]++;
  assert(a[1] == 1 + STEPS);
}

SCENARIO(round_trip_mended) {
#pragma omp target data map(tofrom : a[0:N])
  EACH_STEP
#pragma omp target map(a[0:N])
  a[1]++;
  assert(a[1] == 1 + STEPS);
}

SCENARIO(round_trip_by_updates) {
#pragma omp target data map(to : a[0:N])
  EACH_STEP {
#pragma omp target
    a[1]++;
#pragma omp target update from(a[0:N])
#pragma omp target update to(a[0:N]) // finds: a[0:N] | round trip | remove this
  }
}

SCENARIO(read_only_tofrom) {
  EACH_STEP
#pragma omp target map(a[0:N], sum) // finds: a[0:N] | duplicate transfer, round trip, repeated allocation | map(to: a[0:N])
  sum += a[1];
}

SCENARIO(repeated_allocation) {
  EACH_STEP {
    a[N - 1] = step;
#pragma omp target map(to : a[0:N]) map(sum) // finds: a[0:N] | repeated allocation | add `target update to(a[0:N])`
    sum += a[N - 1];
  }
  assert(sum == STEPS * (STEPS - 1) / 2);
}

static void update_and_add(int *a) {
  EACH_STEP {
    a[N - 1] = step;
#pragma omp target update to(a[0:N])
#pragma omp target map(to : a[0:N]) map(sum)
    sum += a[N - 1];
  }
  assert(sum == STEPS * (STEPS - 1) / 2);
}

SCENARIO(repeated_allocation_mended) {
#pragma omp target data map(to : a[0:N]) // finds: a[0:N] | unused transfer | map(alloc: a[0:N])
  update_and_add(a);
}

SCENARIO(unused_transfer_mended) {
#pragma omp target data map(alloc : a[0:N])
  update_and_add(a);
}

SCENARIO(unused_behind_a_pointer) {
  struct { int *cells; } used = {a}, spare = {b};
#pragma omp target enter data map(to : used, used.cells[0:N])
#pragma omp target enter data map(to : spare, spare.cells[0:N]) // finds: spare.cells | unused transfer, unused allocation | remove
#pragma omp target map(used, sum)
  sum = used.cells[1];
  assert(sum == 1);
}

SCENARIO(two_arrays_in_one_clause) {
  EACH_STEP
#pragma omp target map(to : a[0:N], b[0:N]) map(sum) // finds: a[0:N] | duplicate transfer, repeated allocation | (to: a[0:N]) // finds: b[0:N] | repeated allocation | update to(b[0:N])
  sum += a[1] + b[1]++;
}

SCENARIO(unused_after_the_last_kernel) {
#pragma omp target enter data map(to : a[0:N])
#pragma omp target map(sum)
  sum = a[1];
  a[1]++;
#pragma omp target update to(a[0:N]) // finds: a[0:N] | unused transfer | remove this
}

SCENARIO(unused_beside_kernels) {
#pragma omp target data map(to : a[0:N]) map(alloc : b[0:N]) // finds: b[0:N] | unused allocation | remove b[0:N]
#pragma omp target map(sum)
  sum = a[1];
}

SCENARIO(unused_in_a_region) {
#pragma omp target map(to : a[0:N], b[0:N]) map(sum) // finds: b[0:N] | unused transfer, unused allocation | remove b[0:N]
  sum = a[1];
}

SCENARIO(unused_mended) {
#pragma omp target map(to : a[0:N]) map(sum)
  sum = a[1];
  assert(sum == 1);
}

SCENARIO(implicit) {
  EACH_STEP
#pragma omp target // finds: table | implicit map, round trip, repeated allocation | data map(tofrom: table)
  table[1]++;
  assert(table[1] == STEPS);
}

SCENARIO(implicit_mended) {
#pragma omp target data map(tofrom : table)
  EACH_STEP
#pragma omp target
  table[1]++;
  assert(table[1] == STEPS);
}

SCENARIO(private_copies) {
  EACH_STEP
#pragma omp target firstprivate(table) map(sum) // finds: table | duplicate transfer | drop `firstprivate`
  sum += table[step];
}

SCENARIO(routines) {
#pragma clang loop unroll(disable)
  EACH_STEP {
    int *block = omp_target_alloc(BYTES, 0);            // finds: data from | repeated allocation | allocate the block once
    omp_target_memcpy(block, a, BYTES, 0, 0, 0, host); // finds: data from | duplicate transfer | keep the data
#pragma omp target is_device_ptr(block) map(sum)
    sum += block[1];
    omp_target_free(block, 0);
  }
  omp_target_free(omp_target_alloc(2 * BYTES, 0), 0); // finds: data from | unused allocation | remove this
  assert(sum == STEPS);
}

SCENARIO(routines_mended) {
  int *block = omp_target_alloc(BYTES, 0), *twin = omp_target_alloc(BYTES, 0);
  omp_target_memcpy(block, a, BYTES, 0, 0, 0, host);
  omp_target_memcpy(twin, a, BYTES, 0, 0, 0, host);
  EACH_STEP
#pragma omp target is_device_ptr(block, twin) map(sum)
  sum += block[1] * twin[1];
  omp_target_free(block, 0), omp_target_free(twin, 0);
  assert(sum == STEPS);
}
