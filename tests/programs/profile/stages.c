// Several arrays pass through one kernel. The host writes one of them in each step, after the last, or for each case.
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 4096 };

static void smooth(double *out, const double *in, int count) {
#pragma omp target teams distribute parallel for map(to : in[0:count]) map(tofrom : out[0:count])
  for (int i = 1; i < count - 1; i++) out[i] = 0.4 * (in[i - 1] + in[i + 1]) + 1;
}

static void halve(double *values, int count) {
  for (int i = 0; i < count; i++) values[i] /= 2;
}

int main(void) {
  double *state = calloc(CELLS, sizeof(double)), *stage = calloc(CELLS, sizeof(double));
  double *slope = calloc(CELLS, sizeof(double));
  // It starts with the arrays' length, but is none.
  int left = CELLS;
  while (left > 0) {
    state[0] = left;
    smooth(stage, state, CELLS);
    smooth(slope, stage, CELLS);
    smooth(state, slope, CELLS);
    left -= 64;
    if (left % 2048 == 0) printf("%a\n", stage[1]);
  }
  for (int step = 0;; step++) {
    smooth(stage, slope, CELLS);
    smooth(slope, stage, CELLS);
    if (step == 30) {
      halve(slope, CELLS);
      break;
    }
  }
  for (int start = 0; start < 2; start++) {
    for (int i = 0; i < CELLS; i++) state[i] = start;
    for (int step = 0; step < 40; step++) {
      smooth(stage, state, CELLS);
      smooth(state, stage, CELLS);
    }
    printf("%a\n", state[1]);
  }
  printf("%a %a %a\n", state[1], stage[1], slope[1]);
}
