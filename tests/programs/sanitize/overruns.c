// A kernel or a copy that strays is stopped at its line.
// sanitize: address
#include "runs.h"

static volatile int one = 1;
static double values[2000], sum;
int table[10];
#pragma omp declare target(table)

// run: past_a_section
// exit: 1
// finds: "out of bounds: the kernel goes past the end of `values`" "reads 8 bytes at offset 24"
static void past_a_section(void) {
  int reach = 3 + one;
#pragma omp target map(to : values[0 : 3]) map(tofrom : sum)
  for (int i = 0; i < reach; i++) sum += values[i]; // <- here
}

// run: before_a_section
// exit: 1
// finds: "out of bounds: the kernel goes before the start of `values`" "offset -8"
static void before_a_section(void) {
  int index = 3 - one;
#pragma omp target map(values[3 : 100])
  values[index] = 1; // <- here
}

// run: a_row_too_far
// exit: 1
// finds: "out of bounds: the kernel goes past the end of `grid`" "heap-buffer-overflow"
static void a_row_too_far(void) {
  enum { ROW = 4000 };
  static double grid[8 * ROW], other[8 * ROW];
  int row = 3 + one;
#pragma omp target map(to : other[0 : 4 * ROW]) map(grid[0 : 4 * ROW])
  grid[row * ROW + ROW / 2] = other[0]; // <- here
}

// run: without_the_offset
// exit: 1
// finds: "out of bounds: the kernel goes before the start of `values`" "offset -11992"
static void without_the_offset(void) {
  int index = one;
#pragma omp target map(values[1500 : 500])
  values[index] = 1; // <- here
}

// run: leak
// exit: 1
// finds: "sanitizer report: LeakSanitizer"
static void leak(void) {
  static void *volatile block;
  for (int i = 0; i < 10; i++) block = malloc(100);
}

// run: past_a_global
// exit: 1
// finds: "out of bounds: the kernel goes past the end of `table`" "writes 4 bytes at offset 40"
static void past_a_global(void) {
  int reach = 10 + one;
#pragma omp target update to(table)
#pragma omp target
  for (int i = 0; i < reach; i++) ((volatile int *)table)[i] = i; // <- here
}

// run: past_an_allocation
// exit: 1
// finds: "out of bounds: the kernel goes past the end of a block from `omp_target_alloc`" "5 bytes allocated"
static void past_an_allocation(void) {
  char *block = omp_target_alloc(5, 0);
  int index = 4 + one;
#pragma omp target is_device_ptr(block)
  block[index] = 1; // <- here
}

// run: after_unmapping
// exit: 1
// finds: "use after free: the kernel uses `values` after its mapping has ended"
static void after_unmapping(void) {
  double *kept, *host = values;
#pragma omp target data map(values)
#pragma omp target data use_device_ptr(host)
  kept = host;
#pragma omp target is_device_ptr(kept) map(alloc : values)
  kept[1] = values[1] = 1; // <- here
}

// run: section_too_long
// exit: 1
// finds: "section too long"
static void section_too_long(void) {
  int n = 9 + one, *heap = calloc(n, sizeof *heap);
#pragma omp target map(heap[0 : n + 1]) // <- here
  heap[0] = 1;
}

// run: in_bounds
// never-says: "Sanitizer:"
static void in_bounds(void) {
#pragma omp target teams distribute parallel for map(values[3 : 100]) nowait
  for (int i = 3; i < 103; i++) values[i] = table[i % 10] + 1;
#pragma omp taskwait
  CHECK(values[102] == 1);
}

RUNS(RUN(in_bounds), RUN(past_a_section), RUN(before_a_section), RUN(a_row_too_far), RUN(without_the_offset), RUN(leak),
     RUN(past_a_global), RUN(past_an_allocation), RUN(after_unmapping), RUN(section_too_long))
