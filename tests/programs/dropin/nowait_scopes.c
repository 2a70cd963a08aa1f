// Each construct waits for the `nowait` regions that OpenMP has it wait for, and for no others.
// clang: 19
#include "../check.h"
#include <unistd.h>

// A CPU device can reach a flag through its address.
#define SET(flag) __atomic_store_n((int *)(flag), 1, __ATOMIC_SEQ_CST)
#define AWAIT(flag) \
  while (!__atomic_load_n((int *)(flag), __ATOMIC_SEQ_CST)) usleep(100)

static void set_slowly(int *result) {
#pragma omp target map(from : result[ : 1]) nowait
  usleep(30000), *result = !omp_is_initial_device();
}

// run: the_barrier_of_copyprivate
RUN(the_barrier_of_copyprivate) {
  int result = 0, token;
#pragma omp single copyprivate(token)
  token = 1, set_slowly(&result);
  CHECK(result && token);
}

// run: the_end_of_the_hosts_teams
RUN(the_end_of_the_hosts_teams) {
  for (int teams = 1; teams <= 2; teams++) {
    int a = 0, b = 0, c = 0, d = 0, e = 0;
#pragma omp teams distribute num_teams(teams)
    for (int i = 0; i < 5; i++) set_slowly((int *[]){&a, &b, &c, &d, &e}[i]);
    CHECK(a && b && c && d && e);
  }
}

// run: a_region_that_outlives_its_task
RUN(a_region_that_outlives_its_task) {
  for (int threads = 1; threads <= 3; threads++) {
    int at_barrier = 0, at_end = 0, after = 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp single
#pragma omp task
      set_slowly(&at_barrier);
      CHECK(at_barrier);
#pragma omp single nowait
#pragma omp task
      {
#pragma omp target map(at_end) depend(out : at_end) nowait
        usleep(30000), at_end = 1;
#pragma omp target map(to : at_end) map(after) depend(in : at_end) nowait
        after = at_end;
      }
    }
    CHECK(at_end && after);
  }
}

// run: groups_and_tasks_leave_older_regions_running
RUN(groups_and_tasks_leave_older_regions_running) {
  int go = 0, outer = 0, inner = 0, child = 0, nested = 0;
  size_t go_at = (size_t)&go;
#pragma omp target nowait
  AWAIT(go_at);
#pragma omp taskgroup
  {
    set_slowly(&outer);
#pragma omp taskgroup
    set_slowly(&inner);
    CHECK(inner);
  }
  CHECK(outer);
#pragma omp task if (0) shared(child, nested)
  {
    set_slowly(&child);
#pragma omp task shared(nested)
    nested = 1;
#pragma omp taskwait
    CHECK(child && nested);
  }
  SET(&go);
#pragma omp taskwait
}

// run: a_lone_threads_task_goes_on
RUN(a_lone_threads_task_goes_on) {
  int go[2] = {0}, grouped = 0, waited = 0, left = 0;
  size_t first = (size_t)go, second = (size_t)(go + 1);
#pragma omp parallel num_threads(1)
  {
#pragma omp task depend(out : go)
    {
#pragma omp target map(waited) nowait
      {
        AWAIT(first);
        usleep(20000), waited = 1;
      }
#pragma omp taskgroup
      set_slowly(&grouped);
      CHECK(grouped);
      SET(first);
#pragma omp taskwait
      CHECK(waited);
    }
#pragma omp task
#pragma omp target map(left) nowait
    {
      AWAIT(second);
      usleep(20000), left = 1;
    }
    SET(second);
  }
  CHECK(left);
}

// run: in_a_cancelled_group
// env: OMP_CANCELLATION=true
RUN(in_a_cancelled_group) {
  int steps = 0, started = 0, is_over = 0;
  double error = 1;
#pragma omp parallel num_threads(2)
#pragma omp single
#pragma omp taskgroup
  for (int step = 0; step < 20; step++) {
#pragma omp target map(error) depend(inout : error) nowait
    error /= 2;
#pragma omp task depend(inout : error)
    if (steps++, error < 0.1) {
#pragma omp cancel taskgroup
    }
  }
  CHECK(steps == 4);
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 0) {
#pragma omp taskgroup
#pragma omp task
    {
      set_slowly(&started);
#pragma omp cancel taskgroup
    }
    CHECK(started);
    SET(&is_over);
  } else {
    AWAIT(&is_over);
  }
}

// run: a_set_runs_together
RUN(a_set_runs_together) {
  int cells[3] = {0}, started[2] = {0}, sum = 0;
  size_t own = (size_t)started, other = (size_t)(started + 1), cells_at = (size_t)cells;
#pragma omp target depend(in : cells) nowait
  usleep(20000), ((int *)cells_at)[2] = 1;
  for (int i = 0; i < 2; i++, own = other, other = (size_t)started)
#pragma omp target depend(inoutset : cells) nowait
  {
    int earlier = ((int *)cells_at)[2];
    SET(own);
    AWAIT(other);
    usleep(10000), ((int *)cells_at)[i] = earlier;
  }
#pragma omp target map(to : cells) map(sum) depend(in : cells)
  sum = cells[0] + cells[1];
  CHECK(sum == 2);
}

RUN_MAIN
