// What a region can call: indirect functions, routines through pointers, and its own control variables.
// clang: 22
#include "../check.h"
#include <unistd.h>

int where() { return omp_is_initial_device() ? -1 : omp_get_device_num(); }
#pragma omp declare target enter(where) indirect

// run: indirect
RUN(indirect) {
  int (*function)() = where, place;
#pragma omp target device(2) map(from : place)
  place = function();
  CHECK(place == 2 && function() == -1);
}

// run: routines_through_pointers
RUN(routines_through_pointers) {
#pragma omp target parallel num_threads(2) device(3)
  {
    int (*volatile number)() = omp_get_device_num, (*volatile is_host)() = omp_is_initial_device;
    CHECK(number() == 3 && !is_host() && omp_get_num_devices() == 4 && omp_get_initial_device() == 4);
  }
}

// run: controls_start_afresh
// env: OMP_NUM_THREADS=3 OMP_SCHEDULE=guided,5
RUN(controls_start_afresh) {
  omp_set_num_threads(2), omp_set_schedule(omp_sched_static, 1), omp_set_dynamic(1);
  for (int round = 0; round < 4; round++) {
#pragma omp target nowait
    {
      omp_sched_t kind;
      int chunk;
      omp_get_schedule(&kind, &chunk);
      CHECK(omp_get_max_threads() == 3 && (kind & 0xff) == omp_sched_guided && chunk == 5 && !omp_get_dynamic());
      CHECK(!omp_in_parallel() && !omp_in_explicit_task() && omp_get_level() == 0);
      omp_set_num_threads(7), omp_set_schedule(omp_sched_dynamic, 2);
    }
#pragma omp taskwait
  }
  CHECK(omp_get_max_threads() == 2 && omp_get_dynamic());
}

// run: nested_in_a_task
RUN(nested_in_a_task) {
#pragma omp parallel num_threads(2)
#pragma omp task final(1)
#pragma omp target
  {
    CHECK(!omp_in_final() && !omp_in_explicit_task() && omp_get_ancestor_thread_num(0) == 0);
    omp_set_max_active_levels(2);
#pragma omp parallel num_threads(2)
#pragma omp parallel num_threads(2)
    CHECK(omp_get_active_level() == 2 && omp_get_team_size(1) == 2 && omp_get_ancestor_thread_num(3) == -1);
  }
}

// run: thread_limit_without_teams
// env: OMP_NUM_THREADS=4
RUN(thread_limit_without_teams) {
#pragma omp target thread_limit(2)
#pragma omp parallel
  CHECK(omp_get_num_threads() == 2 && omp_get_thread_limit() == 2);
#pragma omp target thread_limit(3) nowait
#pragma omp parallel num_threads(4)
  CHECK(omp_get_num_threads() == 3);
#pragma omp taskwait
#pragma omp target parallel
  CHECK(omp_get_num_threads() == 4);
}

// run: thread_limit_of_teams
RUN(thread_limit_of_teams) {
#pragma omp target teams num_teams(3) thread_limit(1000)
#pragma omp parallel
  CHECK(omp_get_thread_limit() == 1000 && omp_get_num_threads() <= omp_get_num_procs());
}

// run: lists_count_levels_from_the_region
// env: OMP_NUM_THREADS=2,3,4 OMP_PROC_BIND=primary,spread OMP_PLACES=threads OMP_WAIT_POLICY=passive
RUN(lists_count_levels_from_the_region) {
#pragma omp parallel num_threads(1)
#pragma omp target
  {
    int place = omp_get_place_num(), never = 0;
    CHECK(omp_get_max_threads() == 2 && omp_get_proc_bind() == omp_proc_bind_master);
#pragma omp parallel
    {
      CHECK(omp_get_num_threads() == 2 && omp_get_max_threads() == 3 && omp_get_place_num() == place);
#pragma omp parallel if (never)
      CHECK(omp_get_max_threads() == 4 && omp_get_proc_bind() == omp_proc_bind_spread);
    }
#pragma omp parallel proc_bind(spread)
    CHECK(omp_get_thread_num() == 0 || omp_get_num_places() == 1 || omp_get_place_num() != place);
  }
}

// The first iteration is slow, so that a thread which has run the last one looks for more.
template <class Index> static void dynamic_loop() {
  Index last = 0;
#pragma omp target parallel for schedule(dynamic) lastprivate(last) num_threads(2) map(tofrom : last)
  for (Index i = 0; i < 40; i++) usleep(i == 0 ? 20000 : 0), last = i;
  CHECK(last == 39);
}

// run: lastprivate_of_dynamic_loops
RUN(lastprivate_of_dynamic_loops) {
  dynamic_loop<int>(), dynamic_loop<unsigned>(), dynamic_loop<long>(), dynamic_loop<unsigned long>();
}

// run: task_constructs
RUN(task_constructs) {
  long sum = 0;
#pragma omp target map(tofrom : sum)
  {
#pragma omp taskloop reduction(+ : sum)
    for (int i = 0; i < 100; i++) sum += i;
    omp_event_handle_t event;
#pragma omp task detach(event) depend(out : sum) shared(sum)
    sum++;
#pragma omp task depend(inout : sum) shared(sum)
    sum *= 2;
    omp_fulfill_event(event);
  }
  CHECK(sum == 9902);
}

// run: cancellation
// env: OMP_CANCELLATION=true
RUN(cancellation) {
  for (int round = 0; round < 20; round++)
#pragma omp target parallel num_threads(3)
  {
    if (omp_get_thread_num() == round % 3) {
#pragma omp cancel parallel
    }
#pragma omp barrier
    CHECK(!"the region goes on");
  }
}

// run: exceptions
RUN(exceptions) {
  int caught = 0;
#pragma omp target map(tofrom : caught)
  try {
    throw 7;
  } catch (int value) {
    caught = value;
  }
  CHECK(caught == 7);
}

// run: deep_stack_in_nowait
// env: OMP_STACKSIZE=40M
RUN(deep_stack_in_nowait) {
#pragma omp target nowait
  {
    volatile char large[30 << 20];
    for (int i = sizeof large - 1; i >= 0; i -= 4096) large[i] = omp_get_thread_num();
  }
#pragma omp taskwait
}

// run: nowait_regions_overlap
RUN(nowait_regions_overlap) {
  int *flags = (int *)omp_target_alloc(2 * sizeof(int), 0);
  omp_target_memset(flags, 0, 2 * sizeof(int), 0);
  for (int own = 0; own < 2; own++)
#pragma omp target parallel num_threads(1) is_device_ptr(flags) nowait
  {
    __atomic_store_n(flags + own, 1, __ATOMIC_SEQ_CST);
    while (!__atomic_load_n(flags + !own, __ATOMIC_SEQ_CST)) usleep(100);
  }
#pragma omp taskwait
  omp_target_free(flags, 0);
}

// run: nowait_region_has_every_core
RUN(nowait_region_has_every_core) {
  int usual;
#pragma omp target parallel map(from : usual)
#pragma omp single
  usual = omp_get_num_threads();
#pragma omp target parallel nowait
  CHECK(omp_get_num_threads() == usual);
#pragma omp taskwait
}

// run: interop_waits_for_its_dependences
RUN(interop_waits_for_its_dependences) {
  omp_interop_t object = omp_interop_none;
  int x = 0;
  for (int step = 1; step <= 3; step++) {
#pragma omp target map(tofrom : x) depend(inout : x) nowait
    usleep(5000), x++;
    if (step == 1) {
#pragma omp interop init(targetsync : object) device(2) depend(inout : x)
    } else if (step == 2) {
#pragma omp interop use(object) depend(inout : x)
    } else {
      CHECK(omp_get_interop_int(object, omp_ipr_device_num, NULL) == 2);
#pragma omp interop destroy(object) depend(inout : x)
    }
    CHECK(x == step);
  }
}

RUN_MAIN
