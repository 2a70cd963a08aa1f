// Kernels use pinned and managed memory in place, and mapped host buffers are pinned for as long as they are mapped.
// env: LIBOMPTARGET_LOCK_MAPPED_HOST_BUFFERS=on
#include "gpu.h"

void *llvm_omp_target_alloc_host(size_t, int), *llvm_omp_target_alloc_shared(size_t, int);
void llvm_omp_target_free_host(void *, int), llvm_omp_target_free_shared(void *, int);
void *llvm_omp_target_lock_mem(void *, size_t, int), llvm_omp_target_unlock_mem(void *, int);

enum { COUNT = 1 << 14, MEMORY_TYPE = 2, HOST_MEMORY = 1 };

static int is_pinned(void *address) {
  unsigned type = 0;
  return CUDA(cuPointerGetAttribute, &type, MEMORY_TYPE, address) == 0 && type == HOST_MEMORY;
}

static void use_in_place(int *values) {
  CHECK(values != NULL);
  for (int i = 0; i < COUNT; i++) values[i] = i;
#pragma omp target teams distribute parallel for is_device_ptr(values)
  for (int i = 0; i < COUNT; i++) values[i] += ON_GPU;
  for (int i = 0; i < COUNT; i++) CHECK(values[i] == i + 1);
}

static void use_mapped(int *values) {
  values[COUNT - 1] = 4;
#pragma omp target data map(tofrom : values[ : COUNT])
  {
#pragma omp target
    values[COUNT - 1] += ON_GPU;
    CHECK(is_pinned(values));
  }
  CHECK(values[COUNT - 1] == 5);
}

// The driver refuses a copy that covers both pinned and pageable memory.
static void use_partly_pinned(int *values, int first_pinned) {
  enum { ROWS = 4, COLUMNS = COUNT / ROWS };
  int host = omp_get_initial_device(), *device = omp_target_alloc(COUNT * sizeof(int), 0);
  CHECK(llvm_omp_target_lock_mem(values + first_pinned, COUNT / 2 * sizeof(int), 0) != NULL);
  for (int i = 0; i < COUNT; i++) values[i] = i;
  CHECK(omp_target_memcpy(device, values, COUNT * sizeof(int), 0, 0, 0, host) == 0);
#pragma omp target teams distribute parallel for is_device_ptr(device)
  for (int i = 0; i < COUNT; i++) device[i] += ON_GPU;

  size_t column[] = {ROWS, 1}, origin[] = {0, 0}, shape[] = {ROWS, COLUMNS};
  CHECK(omp_target_memcpy_rect(values, device, sizeof(int), 2, column, origin, origin, shape, shape, host, 0) == 0);
  for (int i = 0; i < COUNT; i++) CHECK(values[i] == i + (i % COLUMNS == 0));
  CHECK(omp_target_memcpy(values, device, COUNT * sizeof(int), 0, 0, host, 0) == 0);
  for (int i = 0; i < COUNT; i++) CHECK(values[i] == i + 1);
  llvm_omp_target_unlock_mem(values + first_pinned, 0);
  omp_target_free(device, 0);
}

int main(void) {
  int *pinned = llvm_omp_target_alloc_host(COUNT * sizeof(int), 0);
  use_in_place(pinned);
  use_mapped(pinned);
  CHECK(is_pinned(pinned));
  llvm_omp_target_free_host(pinned, 0);

  int *managed = llvm_omp_target_alloc_shared(COUNT * sizeof(int), 0);
  use_in_place(managed);
  llvm_omp_target_free_shared(managed, 0);

  int *plain = aligned_alloc(4096, COUNT * sizeof(int));
  memset(plain, 0, COUNT * sizeof(int));
  use_mapped(plain);
  CHECK(!is_pinned(plain));

  // The program's own lock outlives a mapping.
  CHECK(llvm_omp_target_lock_mem(plain, COUNT * sizeof(int), 0) != NULL);
  use_mapped(plain);
  CHECK(is_pinned(plain));
  llvm_omp_target_unlock_mem(plain, 0);
  CHECK(!is_pinned(plain));

  use_partly_pinned(plain, 0);
  use_partly_pinned(plain, COUNT / 2);
  return 0;
}
