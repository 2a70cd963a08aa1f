// A construct that goes wrong names the variable, the clause and the line, and says what to do.
// clang: 22
#include "../check.h"

static int density[16], *pressure;

// run: null_section
// exit: 134
// says: "map(to: pressure[0:8])" "null pointer" "help: allocate"
RUN(null_section) {
#pragma omp target enter data map(to : pressure[0:8]) // <- here
}

// run: null_member_section
// exit: 134
// says: "grid.cells[2000:8]" "null pointer"
RUN(null_member_section) {
  struct { int *cells; } grid = {NULL};
#pragma omp target map(tofrom : grid.cells[2000:8]) // <- here
  grid.cells[2000] = 1;
}

// run: absent_members
// exit: 134
// says: "grid.rows" "grid.columns" "not present"
RUN(absent_members) {
  struct { int rows, columns; } grid = {0};
#pragma omp target map(present, to : grid.rows, grid.columns) // <- here
  grid.rows = grid.columns;
}

// run: harmless_null_sections
// never-says: "ferry:"
RUN(harmless_null_sections) {
  volatile int none = 0;
#pragma omp target map(tofrom : pressure[0:none])
  CHECK(!pressure);
#pragma omp target update from(pressure[0:8])
#pragma omp target exit data map(from : pressure[0:8])
}

// run: crossing_items
// exit: 134
// says: "left[0:8]" "right[0:8]" "overlap" "help: map one section"
RUN(crossing_items) {
  int *left = density, *right = density + 4;
#pragma omp target enter data map(to : left[0:8], right[0:8]) // <- here
}

// run: overlap_with_an_association
// exit: 134
// says: "density[0:16]" "omp_target_associate_ptr"
RUN(overlap_with_an_association) {
  omp_target_associate_ptr(density, omp_target_alloc(8, 0), 8, 0, 0);
#pragma omp target map(density[0:16]) // <- here
  density[0]++;
}

// run: absent_in_update
// exit: 134
// says: "from(present: density[2:3])" "not present" "help: map it first"
RUN(absent_in_update) {
#pragma omp target update from(present : density[2:3]) // <- here
}

// run: absent_in_exit
// exit: 134
// says: "map(present, release: density)"
RUN(absent_in_exit) {
#pragma omp target exit data map(present, release : density) // <- here
}

// run: negative_update
// exit: 134
// says: "density[4:length]" "negative" "[start:length]"
RUN(negative_update) {
  volatile int length = -2;
#pragma omp target update to(density[4:length]) // <- here
}

// run: no_such_device
// exit: 134
// says: "no device 7" "0 to 3" "the host is 4" "OMP_DEFAULT_DEVICE"
RUN(no_such_device) {
#pragma omp target device(7) // <- here
  density[0]++;
}

// run: invalid_device
// exit: 134
// says: "no device -2"
RUN(invalid_device) {
  omp_set_default_device(-2);
#pragma omp target enter data map(to : density) // <- here
}

// run: exit_past_its_mapping
// says: "warning" "density[0:16]" "density[0:8]" "stays mapped"
RUN(exit_past_its_mapping) {
#pragma omp target enter data map(to : density[0:8]) // <- here
#pragma omp target exit data map(from : density[0:16]) // <- here
  CHECK(PRESENT(density));
}

// run: update_past_its_mapping
// says: "warning" "density[0:8:2]" "density[0:8]" "only the mapped part"
RUN(update_past_its_mapping) {
#pragma omp target enter data map(to : density[0:8]) // <- here
  density[6] = density[7] = density[8] = 1;
#pragma omp target update from(density[0:8:2]) // <- here
  CHECK(density[6] == 0 && density[7] == 1 && density[8] == 1);
}

// run: two_strided_members
// exit: 134
// says: "pair.x[0:2:2]" "of its own"
RUN(two_strided_members) {
  struct { int x[4], y[4]; } pair;
#pragma omp target update to(pair.x[0:2:2], pair.y[0:2:2]) // <- here
}

// run: output_survives_the_abort
// exit: 134
// says: "printed before"
RUN(output_survives_the_abort) {
  freopen("/dev/stderr", "a", stdout);
  printf("printed before");
#pragma omp target enter data map(present, to : density)
}

RUN_MAIN
