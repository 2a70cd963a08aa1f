// Constructs that nothing orders race, even if the first has long finished.
// sanitize: thread
// exit: 66
// says: "ThreadSanitizer: data race"
#include "runs.h"
#include <unistd.h>

static int first[1000], second[1000];

static void let_it_finish(void) { usleep(100000); }

// run: no_depend
// finds: "two `nowait` constructs use `first`" "depend(inout: first)" "target task 1" "target task 2"
static void no_depend(void) {
#pragma omp target data map(first, second)
  {
#pragma omp target nowait
    for (int i = 0; i < 1000; i++) first[i] = i; // <- here
    let_it_finish();
#pragma omp target nowait
    for (int i = 0; i < 1000; i++) second[i] = first[i] + 1; // <- here
#pragma omp taskwait
  }
}

// run: no_data_region
// finds: "two `nowait` constructs use `first`"
static void no_data_region(void) {
#pragma omp target teams distribute nowait map(first)
  for (int i = 0; i < 1000; i++) first[i] = i; // <- here
  let_it_finish();
#pragma omp target teams distribute nowait map(first, second)
  for (int i = 0; i < 1000; i++) second[i] = first[i] + 1; // <- here
#pragma omp taskwait
}

// run: large_arrays
// only: clang
// finds: "two `nowait` constructs use `large`"
static void large_arrays(void) {
  enum { LARGE = 12000000 };
  static int large[LARGE];
#pragma omp target enter data map(alloc : large)
#pragma omp target teams distribute parallel for nowait
  for (int i = 0; i < LARGE; i++) large[i] = i; // <- here
  sleep(1);
#pragma omp target teams distribute parallel for nowait
  for (int i = 0; i < LARGE; i++) large[i] += 1; // <- here
#pragma omp taskwait
}

// run: both_only_in
// finds: "two `nowait` constructs use `first`"
static void both_only_in(void) {
#pragma omp target nowait depend(in : first) map(first)
  first[3] = 1; // <- here
  let_it_finish();
#pragma omp target nowait depend(in : first) map(first)
  first[3] += 2; // <- here
#pragma omp taskwait
}

// run: host_reads_early
// finds: "a `nowait` construct and the code beside it use `first`" "a copy by target task 1" "taskwait"
static void host_reads_early(void) {
#pragma omp target nowait map(from : first) // <- here
  for (int i = 0; i < 1000; i++) first[i] = i;
  let_it_finish();
  printf("%d\n", first[500]); // <- here
#pragma omp taskwait
}

// run: host_reads_large_array
// finds: "a `nowait` construct and the code beside it use `large`"
static void host_reads_large_array(void) {
  static double large[2000000];
#pragma omp target nowait map(from : large) // <- here
  large[0] = 1;
  let_it_finish();
  double sum = 0;
  for (int i = 0; i < 2000000; i++) sum += large[i]; // <- here
  printf("%g\n", sum);
#pragma omp taskwait
}

// run: host_reads_the_middle
// finds: "a `nowait` construct and the code beside it use `large`"
static void host_reads_the_middle(void) {
  static double large[1000000];
#pragma omp target nowait map(from : large) // <- here
  large[0] = 1;
  let_it_finish();
  printf("%g\n", large[500000]); // <- here
#pragma omp taskwait
}

// run: two_devices
// finds: "two `nowait` constructs use `first`" "a copy by target task 1" "a copy by target task 2"
static void two_devices(void) {
#pragma omp target nowait map(from : first) device(0) // <- here
  for (int i = 0; i < 1000; i++) first[i] = i + 1;
#pragma omp target nowait map(to : first) map(from : second) device(1) // <- here
  for (int i = 0; i < 1000; i++) second[i] = first[i];
#pragma omp taskwait
}

// run: other_section
// finds: "two `nowait` constructs use `first`"
static void other_section(void) {
#pragma omp target nowait map(from : first[0 : 1000])
  for (int i = 0; i < 1000; i++) first[i] = i + 1;
  let_it_finish();
#pragma omp target nowait map(to : first[1 : 998]) map(from : second)
  for (int i = 1; i < 999; i++) second[i] = first[i];
#pragma omp taskwait
}

// run: locals
// finds: "two `nowait` constructs use `local`"
static void locals(void) {
  int local[100] = {0};
  for (int round = 0; round < 2; round++, let_it_finish())
#pragma omp target nowait map(local)
    local[5] += 1; // <- here
#pragma omp taskwait
}

// run: region_ends_early
// finds: "a `nowait` construct and the code beside it use `first`"
static void region_ends_early(void) {
#pragma omp target data map(from : first)
  {
    int *cells = first;
#pragma omp target nowait
    cells[7] = 1; // <- here
    let_it_finish();
  }
#pragma omp taskwait
}

// run: after_sharing
// finds: "a `nowait` construct and the code beside it use `first`"
static void after_sharing(void) {
  for (int slot = 0; slot < 2; slot++)
#pragma omp target nowait map(first)
    first[slot] = 1;
#pragma omp taskwait
#pragma omp target nowait map(from : first) // <- here
  first[0] = 2;
  let_it_finish();
  printf("%d\n", first[500]); // <- here
#pragma omp taskwait
}

// run: update_beside_kernel
// finds: "`first`" "a copy by the main thread"
static void update_beside_kernel(void) {
#pragma omp target enter data map(to : first)
#pragma omp target nowait
  for (int i = 0; i < 1000; i++) first[i] = i; // <- here
  let_it_finish();
#pragma omp target update from(first) // <- here
#pragma omp taskwait
}

// run: many_kernels_between
// finds: "a `nowait` construct and the code beside it use `first`"
static void many_kernels_between(void) {
#pragma omp target enter data map(to : first, second)
#pragma omp target teams distribute parallel for nowait
  for (int i = 0; i < 1000; i++) first[i] = i; // <- here
  let_it_finish();
  for (int round = 0; round < 100; round++)
#pragma omp target teams distribute parallel for
    for (int i = 0; i < 1000; i++) second[i] += 1;
#pragma omp target teams distribute parallel for
  for (int i = 0; i < 1000; i++) second[i] += first[i]; // <- here
#pragma omp taskwait
}

// run: host_threads
// finds: "two threads of the host use `first`"
static void host_threads(void) {
#pragma omp target data map(first)
#pragma omp parallel num_threads(2)
  {
    int me = omp_get_thread_num();
    if (me == 1) let_it_finish();
#pragma omp target teams distribute num_teams(2 + me)
    for (int i = 0; i < 6; i++) first[i] += 1; // <- here
  }
}

RUNS(RUN(no_depend), RUN(no_data_region), RUN(large_arrays), RUN(both_only_in), RUN(host_reads_early), RUN(host_reads_large_array),
     RUN(region_ends_early), RUN(after_sharing), RUN(update_beside_kernel),
     RUN(many_kernels_between), RUN(host_threads), RUN(host_reads_the_middle), RUN(two_devices), RUN(other_section),
     RUN(locals))
