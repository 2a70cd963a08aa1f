// Teams and their threads see their own numbers, share loops, and meet at barriers.
// flags: -fopenmp
#include <assert.h>
#include <omp.h>

int main(int count, char **) {
  int seen[6][3] = {0}, sum = 0, singles = 0, only_on_device = 0, teams = 5 + count;
#pragma omp target teams num_teams(teams) thread_limit(3) map(seen, singles) map(to : only_on_device)
  {
    int tile[3];
#pragma omp parallel num_threads(3)
    {
      int thread = omp_get_thread_num();
      tile[thread] = thread;
#pragma omp barrier
      seen[omp_get_team_num()][thread] += 100 * omp_get_num_teams() + 10 * omp_get_num_threads() + tile[2 - thread];
#pragma omp single
#pragma omp critical
#pragma omp atomic
      singles++;
    }
    if (omp_get_team_num() == 0) only_on_device = 1;
  }
  for (int team = 0; team < 6; team++) assert(seen[team][0] == 632 && seen[team][2] == 630);
  assert(singles == 6 && !only_on_device);
  for (int round = 0; round < 10; round++) {
#pragma omp target teams distribute parallel for num_teams(1000) thread_limit(128) reduction(+ : sum)
    for (int i = 0; i < 10000; i++) sum += i;
  }
  assert(sum == 499950000);
}
