// Stacks and addresses that suffice on one thread suffice when ferry brings in more, or keeps memory for later.
// measures: memory
#include "../check.h"
#include <pthread.h>
#include <sys/resource.h>

#define USE_STACK(bytes)                                                \
  do {                                                                  \
    int done = 0;                                                       \
    _Pragma("omp target teams distribute map(done) reduction(+ : done)") \
    for (int i = 0; i < 16; i++) {                                      \
      volatile char scratch[bytes];                                     \
      for (int at = (bytes)-1; at >= 0; at -= 512) scratch[at] = 1;     \
      done += scratch[(bytes)-1];                                       \
    }                                                                   \
    CHECK(done == 16);                                                  \
  } while (0)

static void limit_addresses(size_t more) {
  size_t pages = 0;
  FILE *file = fopen("/proc/self/statm", "r");
  CHECK(fscanf(file, "%zu", &pages) == 1), fclose(file);
  struct rlimit limit;
  getrlimit(RLIMIT_AS, &limit), limit.rlim_cur = pages * 4096 + more;
  CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
}

// run: after_host_threads_with_small_stacks
// env: OMP_STACKSIZE=512K OMP_NUM_THREADS=2 KMP_TEAMS_THREAD_LIMIT=2 OMP_WAIT_POLICY=active
RUN(after_host_threads_with_small_stacks) {
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  threads++;
  USE_STACK(3 << 20);
  CHECK(threads == 2);
}

static void *use_large_stack(void *unused) {
  USE_STACK(40 << 20);
  return unused;
}

// run: from_a_thread_with_a_large_stack
// env: OMP_STACKSIZE=4M OMP_NUM_THREADS=2 KMP_TEAMS_THREAD_LIMIT=2
RUN(from_a_thread_with_a_large_stack) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 100 << 20);
  pthread_create(&thread, &attributes, use_large_stack, NULL), pthread_join(thread, NULL);
}

// run: many_threads_under_a_limit
// env: OMP_STACKSIZE=256M
RUN(many_threads_under_a_limit) {
  limit_addresses((omp_get_num_procs() + 10ul) << 29);
  int threads = 0;
#pragma omp target teams num_teams(1) map(threads)
#pragma omp parallel num_threads(32) reduction(+ : threads)
  threads++;
  CHECK(threads == 32);
}

// run: unmapped_memory_is_the_hosts_again
RUN(unmapped_memory_is_the_hosts_again) {
  size_t len = 200 << 20;
#pragma omp target
  {}
  limit_addresses(len * 5 / 2);
  char *data = calloc(len, 1);
#pragma omp target map(data[ : len])
  data[5] = 1;
  char *volatile more = malloc(len);
  CHECK(data[5] == 1 && more);
}

RUN_MAIN
