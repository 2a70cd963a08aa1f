// Each race is found however the teams and threads happen to run.
// sanitize: thread
// exit: 66
// says: "ThreadSanitizer: data race"
#include "runs.h"

static int cells[1001], sum;

// run: neighbours
// finds: "two teams use `cells`" "second array" "4004 bytes mapped as `cells`"
static void neighbours(void) {
#pragma omp target teams distribute map(cells) num_teams(8)
  for (int i = 0; i < 1000; i++) cells[i] = cells[i + 1] + 1; // <- here
}

// run: no_reduction
// finds: "`sum`" "reduction(+: sum)"
static void no_reduction(void) {
#pragma omp target teams distribute parallel for map(tofrom : sum)
  for (int i = 0; i < 1000; i++) sum += i; // <- here
}

// run: shared_temporary
// finds: "two threads use `scratch`" "private(scratch)"
static void shared_temporary(void) {
  static volatile int scratch;
#pragma omp target parallel for map(cells, scratch)
  for (int i = 0; i < 1000; i++) scratch = 2 * i, cells[i] = scratch + 1; // <- here
}

// run: critical_across_teams
// finds: "two teams use `sum`" "`critical` and locks do not order teams"
static void critical_across_teams(void) {
#pragma omp target teams distribute parallel for map(tofrom : sum)
  for (int i = 0; i < 1000; i++) {
#pragma omp critical
    sum += i; // <- here
  }
}

// run: lock_across_teams
// finds: "two teams use `sum`"
static void lock_across_teams(void) {
  omp_lock_t lock;
  omp_init_lock(&lock);
#pragma omp target teams distribute parallel for map(tofrom : sum, lock)
  for (int i = 0; i < 1000; i++) {
    omp_set_lock(&lock);
    sum += i; // <- here
    omp_unset_lock(&lock);
  }
}

// run: no_barrier
// finds: "two threads use `cells`"
static void no_barrier(void) {
  static int mirrored[1000];
#pragma omp target parallel map(cells, mirrored)
  {
#pragma omp for nowait
    for (int i = 0; i < 1000; i++) cells[i] = i; // <- here
#pragma omp for
    for (int i = 0; i < 1000; i++) mirrored[i] = cells[999 - i]; // <- here
  }
}

// run: simd
// finds: "`cells`"
static void simd(void) {
#pragma omp target teams distribute parallel for simd safelen(16) map(cells)
  for (int i = 16; i < 1000; i++) cells[i] = cells[i - 16] + 1; // <- here
}

// run: later_launch
// finds: "two teams use `cells`"
static void later_launch(void) {
  for (int round = 0; round < 50; round++)
#pragma omp target teams distribute map(cells)
    for (int i = 0; i < 16; i++) cells[i == 1 && round == 49 ? 0 : i] += 1; // <- here
}

// run: first_and_last
// finds: "two teams use `cells`"
static void first_and_last(void) {
#pragma omp target teams distribute map(cells) num_teams(1000)
  for (int i = 0; i < 1000; i++) cells[i % 999] += 1; // <- here
}

// run: periodic_boundary
// finds: "two teams use `cells`"
static void periodic_boundary(void) {
#pragma omp target teams distribute map(cells)
  for (int i = 0; i < 1001; i++) cells[i % 1000] += 1; // <- here
}

// run: scratch_section
// finds: "declare it inside the loop"
// never-says: "private("
static void scratch_section(void) {
  volatile int *scratch = malloc(2 * sizeof *scratch);
#pragma omp target parallel for map(cells) map(alloc : scratch[0 : 2])
  for (int i = 0; i < 1000; i++) scratch[0] = 2 * i, cells[i] = scratch[0] + 1; // <- here
}

#pragma omp declare target
static int next_ticket(void) {
  static volatile int tickets;
  return tickets++;
}
#pragma omp end declare target

// run: static_local
// finds: "use `tickets`"
static void static_local(void) {
#pragma omp target parallel for map(cells)
  for (int i = 0; i < 1000; i++) cells[i] = next_ticket();
}

// run: beside_a_reduction
// finds: "two teams use `cells`"
static void beside_a_reduction(void) {
  int most = 0;
#pragma omp target teams distribute parallel for map(cells) reduction(+ : sum) reduction(max : most)
  for (int i = 0; i < 1000; i++) sum += most = cells[i % 900] = i; // <- here
}

// run: sections
// finds: "two threads use `sum`"
static void sections(void) {
#pragma omp target map(tofrom : sum)
#pragma omp parallel sections
  {
    sum += 1;
#pragma omp section
    sum += 2;
  }
}

// run: taskloop
// finds: "`cells`"
static void taskloop(void) {
  int cells[101] = {0};
#pragma omp target parallel map(cells)
#pragma omp single
#pragma omp taskloop
  for (int i = 0; i < 100; i++) cells[i] += cells[i + 1]; // <- here
}

// run: dynamic
// finds: "two threads use `sum`"
static void dynamic(void) {
#pragma omp target parallel for schedule(dynamic) map(tofrom : sum)
  for (int i = 0; i < 4; i++) sum += i; // <- here
}

// run: tasks
// finds: "a task and the code beside it use `sum`" "depend(inout: sum)"
static void tasks(void) {
  int sum = 0;
#pragma omp target parallel map(tofrom : sum)
#pragma omp single
  {
#pragma omp task
    sum += 1; // <- here
#pragma omp task
    sum += 2; // <- here
  }
}

// run: grandchild
// finds: "a task and the code beside it use `sum`"
static void grandchild(void) {
  int sum = 0;
#pragma omp target parallel map(tofrom : sum)
#pragma omp single
  {
#pragma omp task
#pragma omp task
    sum += 1; // <- here
#pragma omp taskwait
    sum += 2; // <- here
  }
}

// run: taskloop_without_group
// finds: "`sum`"
static void taskloop_without_group(void) {
  int sum = 0;
#pragma omp target parallel map(tofrom : sum)
#pragma omp single
#pragma omp taskloop nogroup shared(sum)
  for (int i = 0; i < 100; i++) sum += i;
}

RUNS(RUN(neighbours), RUN(no_reduction), RUN(shared_temporary), RUN(critical_across_teams), RUN(lock_across_teams),
     RUN(no_barrier), RUN(simd), RUN(later_launch), RUN(first_and_last), RUN(beside_a_reduction), RUN(sections),
     RUN(taskloop), RUN(dynamic), RUN(tasks), RUN(periodic_boundary), RUN(scratch_section), RUN(static_local),
     RUN(grandchild), RUN(taskloop_without_group))
