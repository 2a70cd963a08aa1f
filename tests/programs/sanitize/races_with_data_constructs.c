// A kernel that relies on the copy of a data construct races with it, whichever of the two comes first.
// sanitize: thread
// exit: 66
// says: "ThreadSanitizer: data race"
// finds: "use `cells`" "a copy by"
#include "runs.h"
#include <unistd.h>

static int cells[1000], gate;

// Holds back the next construct that depends on `gate`.
static void close_gate(void) {
#pragma omp target nowait depend(out : gate)
  usleep(100000);
}

// run: kernel_after_enter
static void kernel_after_enter(void) {
#pragma omp target enter data map(to : cells) nowait // <- here
  usleep(50000);
#pragma omp target map(alloc : cells)
  cells[7] += 1; // <- here
#pragma omp taskwait
}

// run: kernel_before_enter
static void kernel_before_enter(void) {
  close_gate();
#pragma omp target enter data map(to : cells) nowait depend(in : gate) // <- here
#pragma omp target map(alloc : cells)
  cells[7] += 1; // <- here
#pragma omp taskwait
}

// run: kernel_around_enter
static void kernel_around_enter(void) {
#pragma omp target map(alloc : cells) nowait
  usleep(100000), cells[7] += 1; // <- here
  usleep(50000);
#pragma omp target enter data map(to : cells) nowait // <- here
#pragma omp taskwait
}

// run: enter_after_earlier_use
static void enter_after_earlier_use(void) {
#pragma omp target map(cells)
  cells[7] = 1;
  kernel_after_enter();
}

// run: kernel_after_exit
static void kernel_after_exit(void) {
#pragma omp target enter data map(to : cells)
  close_gate();
#pragma omp target map(alloc : cells) nowait depend(in : gate)
  cells[7] += 1; // <- here
#pragma omp target exit data map(from : cells) // <- here
#pragma omp taskwait
}

// run: kernel_around_exit
static void kernel_around_exit(void) {
#pragma omp target enter data map(to : cells)
#pragma omp target map(alloc : cells) nowait
  usleep(100000), cells[7] += 1; // <- here
  usleep(50000);
#pragma omp target exit data map(from : cells) // <- here
#pragma omp taskwait
}

RUNS(RUN(kernel_after_enter), RUN(kernel_before_enter), RUN(kernel_around_enter), RUN(enter_after_earlier_use),
     RUN(kernel_after_exit), RUN(kernel_around_exit))
