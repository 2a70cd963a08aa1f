// A team has the threads that its code can count on, and they behave as threads do.
// flags: -D_GNU_SOURCE
// clang: 19
#include "../check.h"
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#define LOAD(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define ADD(word) __atomic_add_fetch(word, 1, __ATOMIC_SEQ_CST)

static void *cut_for_each_thread(void *unused) {
  int on_host = omp_get_max_threads();
  for (int step = 0; step < 500; step++) {
    int told, asked = 0, indexed = 0, reported = 0;
#pragma omp target map(from : told) map(asked)
    {
      told = omp_get_max_threads();
#pragma omp parallel reduction(+ : asked)
      asked = omp_get_num_threads() == told;
    }
#pragma omp target parallel reduction(+ : indexed) map(indexed)
    indexed = 1;
#pragma omp target parallel map(reported)
#pragma omp single
    reported = omp_get_num_threads();
    CHECK(told == 4 && asked == 4 && indexed == on_host && (omp_in_parallel() || reported == 4));
  }
  return unused;
}

// run: size_beside_other_kernels
// env: OMP_NUM_THREADS=4
RUN(size_beside_other_kernels) {
  pthread_t other;
  pthread_create(&other, NULL, cut_for_each_thread, NULL);
  cut_for_each_thread(NULL), pthread_join(other, NULL);
#pragma omp parallel num_threads(2)
  cut_for_each_thread(NULL);
}

// run: a_barrier_of_the_programs_own
RUN(a_barrier_of_the_programs_own) {
#pragma omp target teams num_teams(2) thread_limit(12)
  {
    int arrived = 0;
#pragma omp parallel
    {
      int size = omp_get_num_threads();
      for (ADD(&arrived); LOAD(&arrived) != size;) sched_yield();
    }
    CHECK(arrived == 12);
  }
  // The process ends only if no thread of ferry's stays.
  pthread_exit(NULL);
}

static int receive(int *box) {
  int value = 0;
  while (!value) {
#pragma omp atomic read acquire
    value = *box;
  }
  return value;
}

// run: the_first_thread_waits_for_the_second
RUN(the_first_thread_waits_for_the_second) {
  int sum = 0;
#pragma omp target teams num_teams(1) thread_limit(4) map(sum)
  {
    int box = 0;
#pragma omp parallel
    if (omp_get_thread_num() == 0) sum = receive(&box);
    else if (omp_get_thread_num() == 1) ADD(&box);
  }
#pragma omp target teams distribute reduction(+ : sum)
  for (int i = 0; i < 600; i++) {
    int box = i % 100;
#pragma omp parallel sections num_threads(2)
    {
      sum += receive(&box) != 0;
#pragma omp section
      ADD(&box);
    }
  }
  CHECK(sum == 601);
}

// run: a_few_teams_run_at_once
// env: OMP_NUM_THREADS=2 KMP_TEAMS_THREAD_LIMIT=2
RUN(a_few_teams_run_at_once) {
  for (int round = 0; round < 200; round++) {
    int arrived = 0;
#pragma omp target teams num_teams(2) map(arrived)
    for (ADD(&arrived); round % 50 == 49 && LOAD(&arrived) != 2;) sched_yield();
  }
}

// run: each_is_a_thread_of_the_system
RUN(each_is_a_thread_of_the_system) {
  for (int round = 0; round < 200; round++) {
    int owners = 0;
    pthread_t threads[6];
#pragma omp target map(owners, threads)
    {
      omp_nest_lock_t lock;
      omp_init_nest_lock(&lock);
#pragma omp parallel num_threads(6) reduction(+ : owners)
      owners = omp_test_nest_lock(&lock) != 0, threads[omp_get_thread_num()] = pthread_self();
    }
    CHECK(owners == 1);
    for (int i = 0; i < 6; i++)
      for (int j = 0; j < i; j++) CHECK(threads[i] != threads[j]);
  }
}

// run: nested_teams_share_the_limit
// env: OMP_MAX_ACTIVE_LEVELS=2 OMP_THREAD_LIMIT=6
RUN(nested_teams_share_the_limit) {
  int alone = 0, together = 0, teams = 0;
#pragma omp target parallel num_threads(2) map(alone, together, teams)
  {
#pragma omp single
#pragma omp parallel num_threads(5)
    ADD(&alone);
#pragma omp parallel num_threads(5)
    {
      ADD(&together);
#pragma omp single
      for (ADD(&teams); LOAD(&teams) != 2;) sched_yield();
    }
  }
  CHECK(alone == 5 && together == 6);
}

// run: pinning_the_main_thread_keeps_the_cores
RUN(pinning_the_main_thread_keeps_the_cores) {
  int before = omp_get_num_procs(), threads = 0;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  CPU_SET(sched_getcpu(), &mask);
  sched_setaffinity(0, sizeof mask, &mask);
#pragma omp target parallel num_threads(2) map(threads, mask)
  if (omp_get_thread_num() == 1) sched_getaffinity(0, sizeof mask, &mask), threads = CPU_COUNT(&mask);
  CHECK(threads == before);
}

// run: chunks_stay_with_their_teams
RUN(chunks_stay_with_their_teams) {
  int owner[512];
  for (int round = 0; round < 3; round++)
#pragma omp target teams distribute num_teams(200) dist_schedule(static, 1) map(from : owner)
    for (int i = 0; i < 512; i++) owner[i] = round == 2 ? omp_get_team_num() : 0;
  for (int i = 0; i < 512; i++) CHECK(owner[i] == i % 200);
}

#pragma omp declare target
int copies;
static long new_copy(void) { return ADD(&copies), 0; }
#pragma omp end declare target
#pragma omp declare reduction(counted : long : omp_out += omp_in) initializer(omp_priv = new_copy())

// run: large_reductions_get_few_copies
// env: OMP_NUM_THREADS=2 KMP_TEAMS_THREAD_LIMIT=2
RUN(large_reductions_get_few_copies) {
  enum { BINS = 50000, N = 1 << 19 };
  static long bins[BINS];
  for (int round = 0; round < 2; round++) {
#pragma omp target update to(copies)
#pragma omp target teams distribute reduction(counted : bins)
    for (int i = 0; i < N; i++) bins[i % BINS]++;
  }
#pragma omp target update from(copies)
  CHECK(bins[BINS - 1] == 2 * (N / BINS) && copies == 2 * BINS);
}

static volatile sig_atomic_t signalled;
static void note_signal(int number) { signalled = number; }

// run: signals_of_a_kernel_arrive
RUN(signals_of_a_kernel_arrive) {
  int status = 0;
  signal(SIGUSR1, note_signal);
#pragma omp target map(status) nowait
  raise(SIGUSR1), status = system("exec grep -q '^SigBlk:[[:space:]]*0*$' /proc/self/status");
#pragma omp taskwait
  CHECK(signalled == SIGUSR1 && status == 0);
}

#pragma omp declare target
static void visit(int *count, int left) {
  if (++*count, left) {
#pragma omp task
    visit(count, left - 1);
  }
}
#pragma omp end declare target

// run: a_long_chain_of_tasks
RUN(a_long_chain_of_tasks) {
  int count = 0;
#pragma omp target parallel num_threads(2) map(count)
#pragma omp single
  visit(&count, 500000);
  CHECK(count == 500001);
}

RUN_MAIN
