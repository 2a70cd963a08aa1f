// Whatever OpenMP orders is no race.
// sanitize: thread
// never-says: "Sanitizer:" "warning"
#include "runs.h"
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

enum { N = 1000 };
static int a[N], b[N];

// run: chain
static void chain(void) {
  long sum = 0;
#pragma omp target enter data map(to : a, b)
  for (int round = 0; round < 20; round++) {
#pragma omp target teams distribute parallel for map(from : a) nowait depend(out : a) num_teams(2)
    for (int i = 0; i < N; i++) a[i] = i;
#pragma omp target teams distribute parallel for map(to : a) map(from : b) nowait depend(in : a) depend(out : b)
    for (int i = 0; i < N; i++) b[i] = a[i];
#pragma omp target teams distribute parallel for map(to : b) reduction(+ : sum) depend(in : b) num_teams(2)
    for (int i = 0; i < N; i++) sum += b[i];
  }
#pragma omp target exit data map(from : a, b) nowait depend(inout : a, b)
#pragma omp taskwait
  CHECK(sum == 20 * 499500 && b[7] == 7);
}

// run: within_a_team
static void within_a_team(void) {
  int count = 0, total = 0, most = 0, last = 0, order = 0;
#pragma omp target parallel map(a, b, count, total, most, last, order)
  {
    int seed;
#pragma omp single copyprivate(seed)
    seed = 3;
#pragma omp for
    for (int i = 0; i < N; i++) a[i] = i + seed;
#pragma omp for reduction(+ : total) reduction(max : most) lastprivate(last) schedule(guided)
    for (int i = 0; i < N; i++) last = b[i] = a[N - 1 - i], total += b[i], most = b[i] > most ? b[i] : most;
#pragma omp for ordered schedule(dynamic, 3)
    for (int i = 0; i < 50; i++)
#pragma omp ordered
      order = order * 3 % 1001 + i;
#pragma omp for ordered(1)
    for (int i = 1; i < 50; i++) {
#pragma omp ordered depend(sink : i - 1)
      a[i] = a[i - 1] + 1;
#pragma omp ordered depend(source)
    }
#pragma omp critical
    count += total > 0;
  }
  CHECK(count >= 2 && total == 502500 && most == 1002 && last == 3 && a[49] == 52);
}

// run: flush
// only: clang
static void flush(void) {
  int data = 0, is_ready = 0, received = 0;
#pragma omp target parallel num_threads(2) map(data, is_ready, received)
  if (omp_get_thread_num() == 1) {
    data = 7;
#pragma omp flush
#pragma omp atomic write
    is_ready = 1;
  } else {
    for (int seen = 0; !seen;)
#pragma omp atomic read
      seen = is_ready;
#pragma omp flush
    received = data;
  }
  CHECK(received == 7);
}

// run: across_teams
static void across_teams(void) {
  int count = 0;
#pragma omp target teams distribute map(a, count) num_teams(500)
  for (int i = 0; i < N; i++) {
    volatile int own[16];
    int *heap = malloc(sizeof *heap), *pooled = omp_alloc(sizeof *pooled, omp_default_mem_alloc), mine = 0;
    errno = 0;
    *pooled = *heap = own[i % 16] = i;
#pragma omp parallel num_threads(3)
#pragma omp critical
    mine += 1;
    a[i] = *pooled + *heap + own[i % 16] + mine;
    free(heap);
    omp_free(pooled, omp_default_mem_alloc);
#pragma omp atomic
    count++;
  }
  CHECK(count == N && a[10] == 33);
}

#pragma omp declare target
static int fibonacci(int n) {
  if (n < 2) return n;
  int x, y;
#pragma omp task shared(x)
  x = fibonacci(n - 1);
#pragma omp task shared(y)
  y = fibonacci(n - 2);
#pragma omp taskwait
  return x + y;
}
#pragma omp end declare target

// run: tasks
static void tasks(void) {
  int result = 0, x = 0, sum = 0, by_thread[1024] = {0};
#pragma omp target parallel map(result, x, sum, by_thread, a)
  {
#pragma omp single
    {
      result = fibonacci(14);
      for (int i = 0; i < 100; i++) {
#pragma omp task depend(inout : x)
        x += i;
#pragma omp task
        by_thread[omp_get_thread_num()]++;
      }
#pragma omp taskloop reduction(+ : sum)
      for (int i = 0; i < N; i++) sum += a[i] = i;
      result += a[N - 1];
    }
#pragma omp master
    result += x;
  }
  CHECK(result == 377 + 999 + 4950 && sum == 499500);
}

// run: one_mapping_for_many
static void one_mapping_for_many(void) {
#pragma omp parallel num_threads(4)
  for (int round = 0, me = omp_get_thread_num(); round < 20; round++) {
    int scratch[100];
#pragma omp target map(a) map(from : scratch)
    for (int i = 0; i < 100; i++) scratch[i] = a[me] += 1;
#pragma omp target data map(b)
#pragma omp target
    b[me] += 1;
  }
  for (int slot = 10; slot < 30; slot++)
#pragma omp target nowait map(a)
    a[slot] = slot;
#pragma omp taskwait
  CHECK(a[3] == 2000 && b[3] == 20 && a[29] == 29);
}

// run: one_large_mapping_for_many
static void one_large_mapping_for_many(void) {
  static double large[1000000];
  for (int slot = 0; slot < 4; slot++)
#pragma omp target nowait map(large)
    large[slot] = slot;
#pragma omp taskwait
  CHECK(large[3] == 3);
}

// run: host_tasks
static void host_tasks(void) {
  for (int threads = 1; threads <= 2; threads++) {
#pragma omp parallel num_threads(threads)
#pragma omp single
    for (int round = 0; round < 10; round++) {
#pragma omp task depend(inout : a)
      a[0] += 1;
#pragma omp target nowait depend(inout : a) map(a)
      a[0] += 10;
#pragma omp task depend(in : a) depend(inout : b)
      b[0] = a[0];
    }
  }
#pragma omp parallel num_threads(2)
  {
    int me = omp_get_thread_num();
#pragma omp target nowait map(b[me + 1 : 1])
    b[me + 1] = 5;
#pragma omp barrier
    CHECK(b[2 - me] == 5);
  }
#pragma omp taskgroup
#pragma omp target nowait map(a)
  a[1] = 1;
  CHECK(b[0] == 220 && a[1] == 1);
}

static void *use_and_free(void *block) {
  int *values = block;
#pragma omp target teams distribute map(from : values[0 : N])
  for (int i = 0; i < N; i++) values[i] = i;
  CHECK(values[9] == 9);
  free(values);
  return NULL;
}

// run: heap_used_again
static void heap_used_again(void) {
  pthread_t threads[40];
  for (int i = 0; i < 40; i++) pthread_create(&threads[i], NULL, use_and_free, malloc(N * sizeof(int)));
  for (int i = 0; i < 40; i++) pthread_join(threads[i], NULL);
  // Workers end once their last user has.
  usleep(300000);
}

static void fill(int *values) {
#pragma omp target teams distribute map(from : values[0 : N])
  for (int i = 0; i < N; i++) values[i] = i;
  CHECK(values[9] == 9);
}

static void *use_stack_and_pages(void *unused) {
  int local[N], *pages = mmap(NULL, sizeof local, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fill(local);
  fill(pages);
  munmap(pages, sizeof local);
  return NULL;
}

// run: stack_and_pages_used_again
static void stack_and_pages_used_again(void) {
  for (int i = 0; i < 3; i++) {
    pthread_t thread;
    pthread_create(&thread, NULL, use_stack_and_pages, NULL);
    pthread_detach(thread);
    usleep(100000);
  }
}

// run: one_table_for_many
static void one_table_for_many(void) {
  static int sums[8];
  for (int i = 0; i < N; i++) a[i] = i;
  for (int chain = 0; chain < 8; chain++) {
    int *sum = &sums[chain];
#pragma omp target enter data map(to : a) nowait depend(out : sum[0]) device(chain % 2)
#pragma omp target map(alloc : a) map(sum[0 : 1]) nowait depend(inout : sum[0]) device(chain % 2)
    *sum = a[chain];
#pragma omp target exit data map(release : a) nowait depend(inout : sum[0]) device(chain % 2)
    // This one needs no order, since it maps the table for itself.
#pragma omp target map(a, b[chain : 1]) nowait device(chain % 2)
    b[chain] = a[chain];
  }
#pragma omp taskwait
  CHECK(sums[7] == 7 && b[7] == 7);
}

// run: tasks_share_a_mapping
static void tasks_share_a_mapping(void) {
#pragma omp parallel num_threads(2)
#pragma omp single
  for (int slot = 0; slot < 8; slot += 2) {
#pragma omp task
#pragma omp target map(a)
    a[slot] = 1;
#pragma omp task
#pragma omp target data map(a)
#pragma omp target
    a[slot + 1] = 2;
  }
  CHECK(a[6] == 1 && a[7] == 2);
}

#pragma omp declare target
static void count_up(int *cells, int count) {
  if (count == 1) {
    *cells += 1;
    return;
  }
#pragma omp task
  count_up(cells, count / 2);
#pragma omp task
  count_up(cells + count / 2, count - count / 2);
}
#pragma omp end declare target

// run: descendants
static void descendants(void) {
#pragma omp target parallel map(a) num_threads(2)
  {
#pragma omp single
    {
#pragma omp taskgroup
      count_up(a, N);
#pragma omp taskloop num_tasks(4)
      for (int i = 0; i < N; i += 10) count_up(a + i, 10);
#pragma omp taskloop nogroup num_tasks(4)
      for (int i = 0; i < N; i++) a[i] += 1;
#pragma omp taskwait
      count_up(a, N);
    }
#pragma omp master
    count_up(a, 100);
  }
  CHECK(a[0] == 5 && a[N - 1] == 4);
}

// run: sign_of_gamma
static void sign_of_gamma(void) {
#pragma omp target teams distribute map(a)
  for (int i = 0; i < 16; i++) a[i] = lgamma(i + 1.0);
  CHECK(a[4] == 3);
}

// run: nowait_on_the_host
static void nowait_on_the_host(void) {
#pragma omp target teams distribute parallel for if (target : b[0] != 0) map(a) nowait
  for (int i = 0; i < N; i++) a[i] += 1;
#pragma omp taskwait
  CHECK(a[9] == 1);
}

RUNS(RUN(chain), RUN(within_a_team), RUN(flush), RUN(across_teams), RUN(tasks), RUN(one_mapping_for_many),
     RUN(one_large_mapping_for_many), RUN(host_tasks), RUN(heap_used_again), RUN(stack_and_pages_used_again),
     RUN(one_table_for_many), RUN(tasks_share_a_mapping), RUN(descendants), RUN(sign_of_gamma),
     RUN(nowait_on_the_host))
