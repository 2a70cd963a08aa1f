// Everything that the threads of a region can do together.
// env: OMP_CANCELLATION=true OMP_SCHEDULE=dynamic,2
#include "../check.h"
#include <unistd.h>

enum { N = 200 };

static void synchronisation(int threads) {
#pragma omp target
  {
    int order[N], next = 0, guarded = 0, locked = 0, sections = 0, visits[N] = {0}, wave[20][20];
    omp_lock_t lock;
    omp_init_lock(&lock);
#pragma omp parallel num_threads(threads)
    {
      int token = -1;
#pragma omp single copyprivate(token)
      token = 7;
      CHECK(token == 7);
      // Threads drift apart by several loops.
      usleep(omp_get_thread_num() == 1 ? 2000 : 0);
      for (int round = 0; round < 10; round++) {
#pragma omp for schedule(runtime) nowait
        for (int i = 0; i < N; i++) __atomic_add_fetch(visits + i, 1, __ATOMIC_RELAXED);
#pragma omp for schedule(guided, 3) nowait
        for (int i = N - 1; i >= 0; i--) __atomic_add_fetch(visits + i, 1, __ATOMIC_RELAXED);
#pragma omp single nowait
        __atomic_add_fetch(&sections, 10, __ATOMIC_RELAXED);
      }
#pragma omp for ordered schedule(static, 3)
      for (int i = 0; i < N; i++) {
        if (i % 2) {
#pragma omp ordered
          order[next++] = i;
        }
#pragma omp critical(name)
        guarded++;
        omp_set_lock(&lock), locked++, omp_unset_lock(&lock);
      }
#pragma omp sections reduction(+ : sections)
      {
        sections += 1;
#pragma omp section
        sections += 2;
      }
#pragma omp for ordered(2) schedule(static, 1)
      for (int i = 0; i < 20; i++)
        for (int j = 0; j < 20; j++) {
#pragma omp ordered depend(sink : i - 1, j) depend(sink : i, j - 1)
          wave[i][j] = i && j ? (wave[i - 1][j] + wave[i][j - 1]) / 2 + 1 : i + j;
#pragma omp ordered depend(source)
        }
#pragma omp parallel if (threads < 0)
      CHECK(omp_get_level() == 2 && omp_get_num_threads() == 1 && omp_get_team_size(1) == threads);
    }
    omp_destroy_lock(&lock);
    CHECK(next == N / 2 && guarded == N && locked == N && sections == 103 && wave[19][19] == 38);
    for (int i = 0; i < N; i++) CHECK(visits[i] == 20 && order[i / 2] == (i | 1));
  }
}

#pragma omp declare target
static int live;
struct Counted {
  Counted() { __atomic_add_fetch(&live, 1, __ATOMIC_RELAXED); }
  Counted(const Counted &) : Counted() {}
  ~Counted() { __atomic_sub_fetch(&live, 1, __ATOMIC_RELAXED); }
};

static int fibonacci(int n) {
  int a = n, b = 0;
  if (n < 2) return n;
#pragma omp task shared(a) final(n < 6)
  a = fibonacci(n - 1);
#pragma omp task shared(b) untied if (n % 3)
  b = fibonacci(n - 2);
#pragma omp taskwait
  return a + b;
}
#pragma omp end declare target

static void tasks(int threads) {
#pragma omp target
  {
    int chain = 0, reads = 0, sum = 0, modified = 0, last = -1, groups = 0;
#pragma omp parallel num_threads(threads) reduction(task, + : modified)
    {
#pragma omp task in_reduction(+ : modified)
      modified += 1;
#pragma omp master
      {
        CHECK(fibonacci(16) == 987);
        for (int i = 0; i < N; i++) {
#pragma omp task depend(inout : chain) shared(chain, reads)
          CHECK(chain++ == i && reads == 2 * i);
          for (int reader = 0; reader < 2; reader++) {
#pragma omp task depend(in : chain) shared(chain, reads)
            CHECK(chain == i + 1), __atomic_add_fetch(&reads, 1, __ATOMIC_RELAXED);
          }
        }
        Counted counted;
#pragma omp taskloop reduction(+ : sum) firstprivate(counted) lastprivate(last) grainsize(7)
        for (int i = 0; i < N; i++) sum += i, last = i;
#pragma omp taskloop num_tasks(5) firstprivate(counted) shared(groups) if (threads < 0)
        for (int i = N; i > 0; i -= 2) groups++;
#pragma omp taskgroup task_reduction(+ : sum)
        for (int i = 0; i < 10; i++) {
#pragma omp task in_reduction(+ : sum)
          {
            sum++;
#pragma omp task in_reduction(+ : sum)
            sum++;
          }
        }
        CHECK(sum == N * (N - 1) / 2 + 20 && last == N - 1 && groups == N / 2);
      }
    }
    CHECK(chain == N && reads == 2 * N && modified == threads && live == 0);
  }
}

static void cancellation(int threads) {
#pragma omp target
  {
    int after = 0, ran = 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
      for (long i = 0; i < 1L << 50; i++) {
#pragma omp cancel for if (i == 50)
#pragma omp cancellation point for
      }
#pragma omp for schedule(dynamic) reduction(+ : after)
      for (int i = 0; i < N; i++) after++;
#pragma omp single
#pragma omp taskgroup
      for (int i = 0; i < N; i++) {
#pragma omp task depend(inout : ran) shared(ran)
        {
          ran++;
#pragma omp cancel taskgroup if (i == 3)
        }
      }
    }
    CHECK(after == N && ran == 4);
  }
}

static void memory_and_affinity() {
#pragma omp target teams num_teams(2)
#pragma omp parallel num_threads(3)
  {
    omp_set_default_allocator(omp_low_lat_mem_alloc);
    int *block = (int *)omp_alloc(sizeof(int), omp_null_allocator), local = 5;
#pragma omp task allocate(omp_default_mem_alloc : local) firstprivate(local)
    *block = local;
#pragma omp taskwait
    CHECK(*block == 5 && omp_get_default_allocator() == omp_low_lat_mem_alloc);
    omp_free(block, omp_null_allocator);
    char told[40], expected[40];
    omp_capture_affinity(told, sizeof told, "%t/%T %0.2n/%{num_threads} %P");
    sprintf(expected, "%d/2 %02d/3 %d", omp_get_team_num(), omp_get_thread_num(), getpid());
    CHECK(!strcmp(told, expected));
  }
  CHECK(omp_get_default_allocator() == omp_default_mem_alloc);
}

int main() {
  for (int threads = 1; threads <= 5; threads += 2) synchronisation(threads), tasks(threads), cancellation(threads);
  memory_and_affinity();
}
