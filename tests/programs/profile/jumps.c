// The host reads after labels and under #ifdef, picks its array by an index, and returns from within the loop.
#include <stdio.h>
#include <stdlib.h>

static void smooth(double *out, const double *in, int count) {
#pragma omp target teams distribute parallel for map(to : in[0:count]) map(tofrom : out[0:count])
  for (int i = 1; i < count - 1; i++) out[i] = 0.49 * (in[i - 1] + in[i + 1]) + 1;
}

double *field[2];

static int solve(int cells, int last) {
  for (int step = 0; step < 1000; step++) {
    smooth(field[1 - step % 2], field[step % 2], cells);
    switch (step) {
    case 20:
      printf("%a\n", field[step % 2][9]);
      break;
    case 41:
#ifdef VERBOSE
      printf("%a\n", field[0][8]);
#endif
      printf("%a\n", field[0][9]);
    }
    if (step == last) return step;
  }
  return -1;
}

int main(int argc, char **argv) {
  int cells = 2048 << argc;
  for (int i = 0; i < 2; i++) field[i] = calloc(cells, sizeof(double));
  int steps = solve(cells, 150);
  printf("%d %a %a\n", steps, field[0][99], field[1][99]);
}
