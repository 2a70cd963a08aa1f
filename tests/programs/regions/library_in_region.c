// Code of a shared library that a region calls belongs to the region's team, and to the host's outside regions.
// plugin: yes
// clang: 22
#include "../check.h"
#include <dlfcn.h>

enum { N = 48 };

#ifdef PLUGIN
#pragma omp declare target
void by_team(int *cells) {
  for (int i = omp_get_team_num(); i < N; i += omp_get_num_teams()) __atomic_add_fetch(cells + i, 1, __ATOMIC_RELAXED);
}

void orphaned(int *cells) {
#pragma omp for schedule(dynamic)
  for (int i = 0; i < N; i++) cells[i]++;
#pragma omp single
  for (int i = 0; i < N; i++) {
#pragma omp task
    cells[i] += omp_get_num_threads();
  }
}

void own_team(int *cells) {
#pragma omp parallel num_threads(2)
  orphaned(cells);
}
#pragma omp end declare target
#else
int main(int argc, char **argv) {
  typedef void (*function)(int *);
  void *library = dlopen(argv[1], RTLD_NOW);
  function by_team = dlsym(library, "by_team"), orphaned = dlsym(library, "orphaned"), own_team = dlsym(library, "own_team");
  int cells[N] = {0};
#pragma omp target teams num_teams(5) map(cells) firstprivate(by_team)
  by_team(cells);
#pragma omp target parallel num_threads(3) map(cells) firstprivate(orphaned)
  orphaned(cells);
#pragma omp target map(cells) firstprivate(own_team)
  own_team(cells);
#pragma omp parallel num_threads(4)
  orphaned(cells);
  for (int i = 0; i < N; i++) CHECK(cells[i] == 1 + (1 + 3) + (1 + 2) + (1 + 4));
}
#endif
