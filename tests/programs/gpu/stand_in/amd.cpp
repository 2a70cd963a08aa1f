// For the stand-in of AMD's runtime, which runs no kernel. The data is checked here, and the launches in its log.
#include "../gpu.h"

#ifdef UNIFIED
#pragma omp requires unified_shared_memory
#endif

struct Numbered {
  long number;
  Numbered() : number(omp_get_device_num()) {}
  ~Numbered() { number = -1; }
};

#pragma omp declare target
Numbered numbered;
long table[4] = {1, 2, 3, 4};
#pragma omp end declare target

static void launch(int device, long count, int limit) {
  static long values[64] = {0x1234};
  long sum = 7;
#pragma omp target teams distribute parallel for reduction(+ : sum) map(to : values) device(device)
  for (long i = 0; i < count; i++) sum += values[i % 64] + numbered.number;
  // On the host it would have changed.
  CHECK(sum == 7);
#pragma omp target teams distribute parallel for thread_limit(limit) map(to : values) device(device)
  for (long i = 0; i < count; i++) table[i % 4] = values[i % 64];
  // The call through a pointer keeps a main thread apart from the workers.
#pragma omp target teams num_teams(3) thread_limit(limit) ompx_dyn_cgroup_mem(256) device(device)
  {
    if (limit < 0) ((void (*)(void))table[0])();
#pragma omp parallel
    table[1] = omp_get_thread_num();
  }
}

static void move_data(void) {
  static char bytes[3 << 20], seen[sizeof bytes];
  memset(bytes, 1, sizeof bytes);
#pragma omp target enter data map(to : bytes) device(0)
  char *first = (char *)omp_get_mapped_ptr(bytes, 0), *second = (char *)omp_target_alloc(sizeof bytes, 1);
  CHECK(first != bytes && second != NULL);
  bytes[5] = bytes[6] = 2;
#pragma omp target update to(bytes[5 : 1]) device(0)
  CHECK(omp_target_memcpy(second, first, sizeof bytes, 0, 0, 1, 0) == 0);
  CHECK(omp_target_memcpy(seen, second, sizeof bytes, 0, 0, omp_get_initial_device(), 1) == 0);
  CHECK(seen[5] == 2 && seen[6] == 1 && seen[sizeof bytes - 1] == 1);
#pragma omp target exit data map(from : bytes) device(0)
  CHECK(bytes[6] == 1);
  omp_target_free(second, 1);
  table[2] = 0;
#pragma omp target update from(table) device(1)
  CHECK(table[2] == 3);
}

int main(void) {
#ifdef UNIFIED
#pragma omp target
  {}
#else
  CHECK(omp_get_num_devices() >= 2);
  move_data();
  for (long count : (long[]){1000, 50000, 10000000}) launch(1, count, 128);
  launch(0, 300, 1000);
#endif
  fputs("right\n", stderr);
}
