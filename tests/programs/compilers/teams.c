// A region has teams, threads and tasks of its own, whether a plain thread, a team or a nowait task launches it.
// env: OMP_NUM_THREADS=3 OMP_WAIT_POLICY=passive
#include "../check.h"
#include <unistd.h>

enum { N = 1000, TEAMS = 8, REGIONS = 24 };

static void loops(int device) {
  int seen[TEAMS] = {0}, owner[N], hits[N] = {0}, last = -1;
  long sum = 0;
#pragma omp target teams num_teams(TEAMS) thread_limit(2) device(device) map(tofrom : seen)
  {
    CHECK(omp_get_num_teams() == TEAMS && omp_get_level() == 0 && omp_get_num_threads() == 1);
#pragma omp parallel
    {
      CHECK(omp_get_level() == 1 && omp_get_num_threads() <= 2 && omp_get_device_num() == device);
#pragma omp single
      seen[omp_get_team_num()]++;
    }
  }
  for (int team = 0; team < TEAMS; team++) CHECK(seen[team] == 1);

#pragma omp target teams distribute parallel for num_teams(3) dist_schedule(static, 7) schedule(dynamic) \
    reduction(+ : sum) lastprivate(last) device(device) map(tofrom : sum, last)
  for (int i = N - 1; i >= 0; i--) sum += i, owner[i] = omp_get_team_num(), last = i;
  CHECK(sum == N * (N - 1) / 2 && last == 0);
  for (int i = 0; i < N; i++) CHECK(owner[N - 1 - i] == i / 7 % 3);

#pragma omp target teams distribute simd collapse(2) num_teams(TEAMS) device(device)
  for (size_t i = 0; i < 2; i++)
    for (size_t j = 0; j < 3; j++) hits[3 * i + j]++;
  for (int i = 0; i < N; i++) CHECK(hits[i] == (i < 6));

  // Far more teams than threads, with none left out or run twice.
#pragma omp target teams distribute parallel for num_teams(N - 3) dist_schedule(static, 1) device(device)
  for (int i = 0; i < N; i++) hits[i]++, owner[i] = omp_get_team_num();
  for (int i = 0; i < N; i++) CHECK(hits[i] == 1 + (i < 6) && owner[i] == i % (N - 3));

  // Outside a parallel construct, worksharing binds to the region's one thread.
#pragma omp target device(device) map(tofrom : sum)
  {
    sum = 0;
#pragma omp for schedule(guided)
    for (int i = 0; i < N; i++) sum++;
#pragma omp barrier
#pragma omp parallel num_threads(2)
#pragma omp single
    for (int i = 0; i < 10; i++)
#pragma omp task
    {
      CHECK(omp_get_level() == 1 && omp_get_num_threads() == 2 && omp_get_device_num() == device);
#pragma omp atomic
      sum++;
    }
  }
  CHECK(sum == N + 10);
}

// Each region is still running while the next ones are started.
static void nowait_regions(void) {
  int sums[REGIONS] = {0};
  for (int r = 0; r < REGIONS; r += 3) {
#pragma omp target teams distribute parallel for num_teams(2) reduction(+ : sums[r]) map(tofrom : sums[r:1]) nowait
    for (int i = 0; i < 4; i++) usleep(2000), sums[r] += i;
#pragma omp target parallel num_threads(2) map(tofrom : sums[r + 1:1]) nowait
    {
      CHECK(omp_get_level() == 1 && omp_get_num_threads() == 2), usleep(8000);
#pragma omp atomic
      sums[r + 1] += 3;
    }
#pragma omp target map(from : sums[r + 2:1]) nowait
    sums[r + 2] = 5 + omp_get_num_threads(), usleep(8000);
    usleep(1000);
  }
#pragma omp taskwait
  for (int r = 0; r < REGIONS; r++) CHECK(sums[r] == 6);
}

int main(void) {
  loops(1);
  nowait_regions();
#pragma omp parallel
  loops(omp_get_thread_num());
#pragma omp parallel num_threads(2)
  nowait_regions();
}
