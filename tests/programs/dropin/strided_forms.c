// What clang's records leave out of a strided update comes from its text, or from what its size can mean. If neither
// tells, the update is refused.
// clang: 22 22
#include "../check.h"

static int m[6][8], cube[4][3][8];
static volatile int one = 1, two = 2;

// The device has ones, and the host zeros.
__attribute__((constructor)) static void fill(void) {
  for (int i = 0; i < 48; i++) m[i / 8][i % 8] = 1;
  for (int i = 0; i < 96; i++) cube[i / 24][i / 8 % 3][i % 8] = 1;
}
static void enter(void) {
#pragma omp target enter data map(to : m, cube)
  memset(m, 0, sizeof m), memset(cube, 0, sizeof cube);
}

// run: outer_offsets_and_steps
RUN(outer_offsets_and_steps) {
  enter();
#pragma omp target update from(cube[1 : 2 : 2][1 : 1 : 2][two : 2 : 3])
  for (int i = 0; i < 96; i++) CHECK(cube[i / 24][i / 8 % 3][i % 8] == (i / 24 % 2 && i / 8 % 3 == 1 && i % 8 % 3 == 2));
}

// run: subscript_as_section
RUN(subscript_as_section) {
  enter();
#pragma omp target update from(m[3 : 1][1 : 2 : 2])
  for (int i = 0; i < 48; i++) CHECK(m[i / 8][i % 8] == (i == 25 || i == 27));
}

// run: one_element_with_any_step
RUN(one_element_with_any_step) {
  enter();
  int *row = m[1], step = two;
#pragma omp target update from(row[3 : 1 : step])
  for (int i = 0; i < 48; i++) CHECK(m[i / 8][i % 8] == (i == 11));
}

// run: leading_subscript
// exit: 134
// says: "m[3][1:2:2]" "subscript" "[i:1]"
RUN(leading_subscript) {
  enter();
#pragma omp target update from(m[3][1 : 2 : 2]) // <- here
}

// run: variable_outer_step
// exit: 134
// says: "row size"
RUN(variable_outer_step) {
  enter();
#pragma omp target update from(m[1 : 2 : two][0 : 3]) // <- here
}

RUN_MAIN
