// Host storage, device memory routines, and what is only worth a warning.
#include "scenario.h"
#include <sys/mman.h>

// finds: "section too long" "`cells`" "ends 4 bytes past"
SCENARIO(long_heap_section) {
  int *cells = calloc(n, sizeof *cells);
#pragma omp target map(cells[1:n - !wrong]) // <- here
  cells[1] = 1;
  free(cells);
}

// The runtime refuses the construct, and the checker says why.
// finds: "section too long" "`low`"
SCENARIO(section_runs_into_neighbour) {
  char *one = calloc(1, 3000), *other = calloc(1, 3000), *low = one < other ? one : other, *high = one < other ? other : one;
#pragma omp target data map(high[0:3000])
#pragma omp target map(low[0:wrong ? high - low + 8 : 3000]) // <- here
  low[0] = 1;
}

// finds: "section too long" "`table`" "storage of 400 bytes"
SCENARIO(long_static_section) {
  static int table[100];
#pragma omp target map(table[0:100 + wrong * n]) // <- here
  table[0] = 1;
}

// finds: "section too long" "`table`" "storage of 120 bytes"
SCENARIO(long_local_section) {
  int table[10][3] = {0};
#pragma omp target map(table[0:10 + wrong]) // <- here
  table[0][0] = 1;
}

// needs: once
// finds: "section too long" "`table`"
SCENARIO(long_variable_length_section) {
  int table[100 * n];
  memset(table, 0, sizeof table);
#pragma omp target map(to : table[0:wrong ? sizeof table : 100 * n]) // <- here
  table[0] = 1;
}

// finds: "freed while mapped" "`ring`"
SCENARIO(freed) {
  int *ring = calloc(n, sizeof *ring);
#pragma omp target enter data map(to : ring[1:n - 1]) // <- here
#pragma omp target exit data map(delete : ring[1:n - 1]) if (!wrong)
  free(ring); // <- here
}

// finds: "freed while mapped" "`ring`"
SCENARIO(reallocated) {
  int *ring = calloc(n, sizeof *ring), *longer = NULL;
#pragma omp target data map(ring[0:n])
  if (wrong)
    longer = realloc(ring, 9 * n * sizeof *ring); // <- here
  kept = (size_t)longer;
}

// finds: "freed while mapped" "`pages`"
SCENARIO(unmapped_pages) {
  char *pages = mmap(NULL, n, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#pragma omp target enter data map(to : pages[0:n])
#pragma omp target exit data map(from : pages[0:n]) if (!wrong)
  assert(!munmap(pages, n)); // <- here
}

__attribute__((noinline)) static void use_local(int releases) {
  int local[8] = {0};
#pragma omp target enter data map(to : local)
#pragma omp target exit data map(release : local) if (releases)
}

// finds: "freed while mapped" "`local`" "has returned"
SCENARIO(local_outlives_function) {
  use_local(!wrong);
  use_local(1);
  kept = 0;
}

// finds: "use after free" "omp_target_alloc after it was freed"
SCENARIO(kernel_uses_freed_block) {
  double *block = omp_target_alloc(n * sizeof *block, 0); // <- here
  if (wrong)
    omp_target_free(block, 0); // <- here
  kept = (size_t)omp_target_alloc(n * sizeof *block, 0);
#pragma omp target is_device_ptr(block)
  block[n - 1] = 1; // <- here
}

// finds: "use after free" "the routine reads"
SCENARIO(copy_from_freed_block) {
  double *block = omp_target_alloc(n * sizeof *block, 0);
  if (wrong) omp_target_free(block, 0);
  kept = omp_target_memcpy(data, block, n * sizeof *block, 0, 0, omp_get_initial_device(), 0); // <- here
}

// finds: "use after free" "freed twice"
SCENARIO(freed_twice) {
  void *block = omp_target_alloc(n, 0);
  if (wrong) omp_target_free(block, 0);
  omp_target_free(block, 0); // <- here
  kept = 0;
}

// finds: "out of bounds" "the routine writes past the end"
SCENARIO(copy_past_block) {
  void *block = omp_target_alloc(n, 0); // <- here
  kept = omp_target_memcpy(block, data, n, wrong, 0, 0, omp_get_initial_device()); // <- here
}

// needs: once
// finds: "out of bounds" "the routine writes outside a heap block of the host"
SCENARIO(copy_past_host_block) {
  void *block = omp_target_alloc(n, 0);
  kept = omp_target_memcpy(malloc(n - wrong), block, n, 0, 0, omp_get_initial_device(), 0); // <- here
}

// finds: "out of bounds" "the kernel writes past the end of a block"
SCENARIO(kernel_past_block) {
  int *block = omp_target_alloc(n * sizeof *block, 0);
#pragma omp target is_device_ptr(block)
  block[n - !wrong] = 1; // <- here
}

// finds: "swapped devices" "memory of device 0 for memory of the host"
SCENARIO(host_and_device_swapped) {
  int host = omp_get_initial_device();
  double *block = omp_target_alloc(n * sizeof *block, 0);
  kept = omp_target_memcpy(data, block, n * sizeof *block, 0, 0, wrong ? 0 : host, wrong ? host : 0); // <- here
}

// finds: "swapped devices" "memory of device 0 for memory of device 1"
SCENARIO(two_devices_swapped) {
  void *from = omp_target_alloc(n, 0), *to = omp_target_alloc(n, 1);
  kept = omp_target_memcpy(to, from, n, 0, 0, !wrong, wrong); // <- here
}

// needs: once
// finds: "swapped devices" "omp_target_free takes memory of device 0 for memory of the host"
SCENARIO(freed_on_the_host) {
  omp_target_free(omp_target_alloc(n, 0), wrong ? omp_get_initial_device() : 0); // <- here
  kept = 0;
}

// needs: once
// finds: "swapped devices" "omp_target_free takes memory of the host for memory of device 0"
SCENARIO(host_block_freed_on_a_device) {
  omp_target_free(wrong ? malloc(n) : omp_target_alloc(n, 0), 0); // <- here
  kept = 0;
}

// finds: "swapped devices" "the kernel takes memory of device 1"
SCENARIO(kernel_on_other_device) {
  char *block = omp_target_alloc(n, wrong);
#pragma omp target is_device_ptr(block)
  block[0] = 1; // <- here
}

// warns: "never released" "`data`"
SCENARIO(entered_twice) {
  data = calloc(n, sizeof *data);
  for (int i = 0; i <= wrong; i++) {
#pragma omp target enter data map(to : data[0:n]) // <- here
  }
#pragma omp target exit data map(release : data[0:n])
}

// libomp frees its blocks at exit, which is no fault of the program's.
// needs: once
// warns: "never released" "`table`"
SCENARIO(kept_to_the_end) {
  int *table = omp_alloc(100 * sizeof *table, omp_default_mem_alloc);
#pragma omp target enter data map(alloc : table[0:100]) // <- here
#pragma omp target exit data map(delete : table[0:100]) if (!wrong)
}

// warns: "update of unmapped data" "`data[0:n]`, which is not mapped"
SCENARIO(update_on_other_device) {
#pragma omp target data map(data[0:n])
  {
#pragma omp target update to(data[0:n]) device(wrong) // <- here
  }
}

// warns: "update of unmapped data" "only partly mapped"
SCENARIO(update_too_long) {
#pragma omp target data map(data[0:n - 1])
  {
#pragma omp target update from(data[0:n - !wrong]) // <- here
  }
}

// warns: "aliased items" "`data[0:1]`" "`other[0:1]`"
SCENARIO(aliased) {
  double *other = data + !wrong;
#pragma omp target map(to : data[0:1]) map(from : other[0:1]) // <- here
  other[0] = data[0];
}
