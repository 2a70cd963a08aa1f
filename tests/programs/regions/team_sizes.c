// How many teams and threads a region gets, and which of them are real.
// flags: -fopenmp-version=60 -D_GNU_SOURCE
// clang: 22
#include "../check.h"
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

// Counts the process's threads, or only the workers that are not asleep.
static int threads(int only_awake_workers) {
  int count = 0;
  DIR *folder = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(folder));) {
    char path[300], line[200] = "";
    sprintf(path, "/proc/self/task/%s/stat", entry->d_name);
    FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (!file) continue;
    fgets(line, sizeof line, file), fclose(file);
    count += !only_awake_workers || strstr(line, "(ferry-worker) R");
  }
  return closedir(folder), count;
}

// run: tile_and_barrier
RUN(tile_and_barrier) {
  enum { TEAMS = 20, WIDTH = 16 };
  int out[TEAMS][WIDTH] = {0};
#pragma omp target teams num_teams(TEAMS) thread_limit(WIDTH) map(out)
  {
    int tile[WIDTH] = {0};
#pragma omp parallel
    {
      int t = omp_get_thread_num();
      tile[t] = t + 1;
#pragma omp barrier
      out[omp_get_team_num()][t] = tile[WIDTH - 1 - t];
    }
  }
  for (int i = 0; i < TEAMS * WIDTH; i++) CHECK(out[i / WIDTH][i % WIDTH] == WIDTH - i % WIDTH);
}

// run: indexed_as_in_cuda
RUN(indexed_as_in_cuda) {
  enum { TEAMS = 500, WIDTH = 128 };
  static char seen[TEAMS * WIDTH];
  for (int round = 1; round <= 3; round++) {
#pragma omp target teams num_teams(TEAMS) thread_limit(WIDTH) map(seen)
#pragma omp parallel
    seen[omp_get_team_num() * WIDTH + omp_get_thread_num()]++;
    for (int i = 0; i < TEAMS * WIDTH; i++) CHECK(seen[i] == round);
  }
  CHECK(threads(0) <= omp_get_num_procs());
}

// run: code_that_adapts_needs_no_threads
RUN(code_that_adapts_needs_no_threads) {
  enum { TEAMS = 2000, WIDTH = 128 };
  static char seen[TEAMS][WIDTH];
#pragma omp target teams num_teams(TEAMS) thread_limit(WIDTH) map(seen)
  {
#pragma omp parallel num_threads(WIDTH)
    for (int i = omp_get_thread_num(); i < WIDTH; i += omp_get_num_threads()) seen[omp_get_team_num()][i]++;
#pragma omp parallel for
    for (int i = 0; i < WIDTH; i++) seen[omp_get_team_num()][i]++;
    int most = omp_get_max_threads();
#pragma omp parallel
    CHECK(omp_get_thread_num() < most);
  }
  for (int i = 0; i < TEAMS * WIDTH; i++) CHECK(seen[i / WIDTH][i % WIDTH] == 2);
  CHECK(threads(0) <= omp_get_num_procs());
}

// run: named_threads_can_wait_for_each_other
RUN(named_threads_can_wait_for_each_other) {
#pragma omp target teams num_teams(3)
  {
    int arrived = 0;
#pragma omp parallel num_threads(16)
    {
      __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
      while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) != 16) sched_yield();
    }
  }
}

// run: threads_in_turn_become_real
RUN(threads_in_turn_become_real) {
  int sum = 0;
#pragma omp target teams distribute num_teams(2) reduction(+ : sum)
  for (int row = 0; row < 400; row++) {
    int cells[8];
#pragma omp parallel num_threads(8) reduction(+ : sum)
    {
#pragma omp for
      for (int i = 0; i < 8; i++) cells[i] = omp_get_thread_num();
      sum += cells[7 - omp_get_thread_num()];
    }
  }
  CHECK(sum == 400 * 28);
}

// run: strict_is_exact
RUN(strict_is_exact) {
  int one = 0, many = 0;
#pragma omp target teams num_teams(1) map(one)
#pragma omp parallel num_threads(strict : 1)
#pragma omp atomic
  one++;
#pragma omp target teams num_teams(20) map(many)
#pragma omp parallel for num_threads(strict : 70)
  for (int i = 0; i < 1; i++) {
#pragma omp atomic
    many += omp_get_num_threads();
  }
  CHECK(one == 1 && many == 20 * 70);
}

// run: teams_that_are_seen_keep_their_iterations
RUN(teams_that_are_seen_keep_their_iterations) {
  enum { TEAMS = 300, N = 3 * TEAMS };
  int owner[N], visits[N] = {0}, bodies = 0;
  for (int round = 1; round <= 3; round++) {
#pragma omp target teams distribute parallel for num_teams(TEAMS) dist_schedule(static) map(from : owner)
    for (int i = 0; i < N; i++) owner[i] = omp_get_team_num();
    // These teams are merged for the loop, but each still runs the rest.
#pragma omp target teams num_teams(TEAMS) map(visits) reduction(+ : bodies)
    {
      bodies += omp_get_num_teams() == TEAMS;
#pragma omp distribute parallel for dist_schedule(static, 2)
      for (int i = 0; i < N; i++) visits[i]++;
    }
    for (int i = 0; i < N; i++) CHECK(owner[i] == i / 3 && visits[i] == round && bodies == round * TEAMS);
  }
}

// run: only_a_loop_gets_several_teams
// env: OMP_NUM_THREADS=3 KMP_TEAMS_THREAD_LIMIT=3
RUN(only_a_loop_gets_several_teams) {
#pragma omp target teams distribute
  for (int i = 0; i < 100; i++) CHECK(omp_get_num_teams() == 24);
#pragma omp target teams
#pragma omp parallel
  CHECK(omp_get_num_teams() == 1 && omp_get_num_threads() == 3);
}

// run: variables_for_teams
// env: OMP_NUM_TEAMS=5 OMP_TEAMS_THREAD_LIMIT=3
RUN(variables_for_teams) {
#pragma omp target teams
#pragma omp parallel num_threads(7)
  CHECK(omp_get_num_teams() == 5 && omp_get_thread_limit() == 3 && omp_get_num_threads() == 3);
}

// run: host_threads_share_the_workers
// env: OMP_NUM_THREADS=16 KMP_TEAMS_THREAD_LIMIT=16 KMP_BLOCKTIME=0 KMP_WARNINGS=0
RUN(host_threads_share_the_workers) {
  long total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int block = 0; block < 160; block++) {
    long sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum) map(sum)
    for (int i = 0; i < 1000; i++) sum += i;
#pragma omp target parallel for reduction(+ : sum) map(sum)
    for (int i = 0; i < 1000; i++) sum += i, usleep(i == 0 ? 1000 : 0);
    total += sum;
  }
  CHECK(total == 320 * 499500L && threads(0) < 32);
}

// run: the_hosts_spinning_threads_are_borrowed
// env: OMP_NUM_THREADS=2 KMP_TEAMS_THREAD_LIMIT=2 OMP_WAIT_POLICY=active
RUN(the_hosts_spinning_threads_are_borrowed) {
  pthread_t on_host[2], in_region[2];
#pragma omp parallel
  on_host[omp_get_thread_num()] = pthread_self();
#pragma omp target parallel map(from : in_region)
  {
    CHECK(omp_get_level() == 1 && omp_get_num_threads() == 2);
#pragma omp barrier
    in_region[omp_get_thread_num()] = pthread_self();
  }
  CHECK(!memcmp(on_host, in_region, sizeof on_host) && threads(0) == 2);
}

// run: places_are_not_shared
// env: OMP_PROC_BIND=close OMP_NUM_THREADS=8 KMP_TEAMS_THREAD_LIMIT=8 OMP_PLACES={0},{0},{0},{0},{0},{0},{0},{0}
RUN(places_are_not_shared) {
  int threads_on[8] = {0}, arrived = 0;
#pragma omp target teams num_teams(2) map(threads_on, arrived)
#pragma omp parallel
  {
    CHECK(sched_getcpu() == 0 && omp_get_partition_num_places() == 4);
    __atomic_add_fetch(&threads_on[omp_get_place_num()], 1, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) != 8) sched_yield();
  }
  for (int place = 0; place < 8; place++) CHECK(threads_on[place] == 1);
}

// run: workers_follow_the_launcher
RUN(workers_follow_the_launcher) {
  for (int round = 0; round < 2; round++) {
    int mode = round ? FE_UPWARD : FE_TONEAREST;
    fesetround(mode);
#pragma omp target parallel num_threads(3)
    {
      sigset_t blocked;
      pthread_sigmask(SIG_BLOCK, NULL, &blocked);
#pragma omp barrier
      CHECK(fegetround() == mode && sigismember(&blocked, SIGINT) == (omp_get_thread_num() != 0));
    }
  }
}

// run: idle_workers_sleep_and_do_not_outlive_the_program
RUN(idle_workers_sleep_and_do_not_outlive_the_program) {
#pragma omp target parallel num_threads(4)
  {
#pragma omp barrier
  }
#pragma omp target nowait
  {}
#pragma omp taskwait
  CHECK(threads(0) >= 4);
  while (threads(1) != 0) usleep(1000);
  pthread_exit(NULL);
}

RUN_MAIN
