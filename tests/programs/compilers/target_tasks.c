// `nowait` constructs run beside the host, and keep their order with its tasks.
#include "../check.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

// A CPU device can reach these through their addresses, which lets a kernel and the host watch each other.
#define SET(flag) __atomic_store_n((int *)(flag), 1, __ATOMIC_SEQ_CST)
#define AWAIT(flag) \
  while (!__atomic_load_n((int *)(flag), __ATOMIC_SEQ_CST)) usleep(100)

static void chain_runs_while_the_host_works(void) {
  int x = 0, go = 0, done = 0;
  size_t go_at = (size_t)&go, done_at = (size_t)&done;
#pragma omp target enter data map(to : x) depend(out : x) nowait
#pragma omp target map(x) depend(inout : x) nowait
  {
    AWAIT(go_at);
    x += !omp_is_initial_device();
  }
#pragma omp target map(x) depend(inout : x) nowait
  x *= 10;
#pragma omp target exit data map(from : x) depend(inout : x) nowait
#pragma omp target depend(in : x) nowait
  SET(done_at);
  SET(&go);
  AWAIT(&done);
  CHECK(x == 10);
#pragma omp taskwait
}

static void ordered_with_host_tasks(void) {
  int x = 0, go = omp_get_num_threads() == 1, seen = 0;
  size_t go_at = (size_t)&go;
  for (int step = 0; step < 60; step += 3) {
#pragma omp target map(x) depend(inout : x) nowait
    {
      AWAIT(go_at);
      usleep(200), CHECK(x++ == step);
    }
#pragma omp task depend(in : x) shared(x)
    usleep(200), CHECK(x == step + 1);
#pragma omp task depend(inout : x) shared(x)
    usleep(200), x += 2;
    // Beside other threads, making a host task must not have waited for the kernel.
    SET(&go);
  }
#pragma omp target map(x) depend(inout : x)
  CHECK(x++ == 60);
#pragma omp target map(x) depend(inout : x) nowait
  usleep(2000), x++;
#pragma omp taskwait depend(in : x)
  CHECK(x == 62);
#pragma omp taskwait
#pragma omp target map(x) depend(out : x) nowait
  usleep(2000), x++;
#pragma omp task depend(in : x) shared(x, seen)
  seen = x;
#pragma omp taskwait
  CHECK(seen == 63);
}

static void waited_for_by_groups_and_barriers(void) {
  int x = 0;
#pragma omp taskgroup
  {
#pragma omp task shared(x)
    {
#pragma omp target map(x) nowait
      usleep(2000), x++;
    }
  }
  CHECK(x == 1);
#pragma omp target map(x) nowait
  usleep(2000), x++;
#pragma omp barrier
  CHECK(x == 2);
}

// run: outside_parallel
RUN(outside_parallel) {
  for (int round = 0; round < 2; round++)
    chain_runs_while_the_host_works(), ordered_with_host_tasks(), waited_for_by_groups_and_barriers();
}

// run: in_parallel
RUN(in_parallel) {
  for (int threads = 3; threads > 0; threads--) {
    int x[3] = {0};
#pragma omp parallel num_threads(threads)
    {
      int *own = x + omp_get_thread_num();
      ordered_with_host_tasks(), waited_for_by_groups_and_barriers();
#pragma omp target map(own[0 : 1]) nowait
      usleep(2000), ++*own;
    }
    for (int i = 0; i < threads; i++) CHECK(x[i] == 1);
  }
}

// run: after_a_detached_task
RUN(after_a_detached_task) {
  int x = 0;
  omp_event_handle_t event;
#pragma omp task detach(event) depend(out : x)
  {}
#pragma omp target map(x) depend(inout : x) nowait
  x *= 2;
  usleep(5000), x = 21;
  omp_fulfill_event(event);
#pragma omp taskwait
  CHECK(x == 42);
}

// run: keeps_the_default_device
RUN(keeps_the_default_device) {
  int where[3];
  for (int device = 0; device < 3; device++) {
    omp_set_default_device(device);
#pragma omp target map(from : where[device : 1]) nowait
    where[device] = omp_get_device_num();
  }
#pragma omp taskwait
  CHECK(where[0] == 0 && where[1] == 1 && where[2] == 2);
}

static void *offload(void *result) {
  int *x = result;
#pragma omp target map(x[0 : 1]) nowait
  usleep(2000), ++*x;
  return NULL;
}

static void offload_and_wait(void) {
  int x = 0;
  offload(&x);
#pragma omp taskwait
  CHECK(x == 1);
}

// run: threads_come_and_go
RUN(threads_come_and_go) {
  for (int x = 0, round = 1; round < 4; round++) {
    pthread_t thread;
    offload_and_wait();
    pthread_create(&thread, NULL, offload, &x), pthread_join(thread, NULL);
    CHECK(x == round);
  }
}

// run: after_nested_teams_and_before_tasks
RUN(after_nested_teams_and_before_tasks) {
  int count = 0;
  omp_set_max_active_levels(2);
#pragma omp parallel num_threads(2)
#pragma omp parallel num_threads(2)
  usleep(100);
  for (int round = 0; round < 3; round++) {
    offload_and_wait();
#pragma omp parallel num_threads(3)
#pragma omp task shared(count)
#pragma omp atomic
    count++;
  }
  CHECK(count == 9);
}

// run: in_the_child_of_a_fork
RUN(in_the_child_of_a_fork) {
  int x = 0, status;
  offload_and_wait(), offload(&x);
  if (fork() == 0) chain_runs_while_the_host_works(), _exit(0);
  wait(&status);
#pragma omp taskwait
  CHECK(status == 0 && x == 1);
}

// run: around_a_hard_pause
RUN(around_a_hard_pause) {
  for (int round = 0; round < 3; round++) offload_and_wait(), omp_pause_resource_all(omp_pause_hard);
}

// run: pending_at_exit
// says: "the last region has run"
RUN(pending_at_exit) {
  static int x;
  offload_and_wait();
#pragma omp target depend(out : x) nowait
  usleep(20000);
#pragma omp target depend(in : x) nowait
  dprintf(2, "the last region has run\n");
}

RUN_MAIN
