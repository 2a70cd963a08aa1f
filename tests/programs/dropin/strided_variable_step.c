// With -g, an update whose step clang has dropped is refused, and never moves other elements in silence.
// exit: 134
// says: "x[0:3:step]" "does not send its step" "omp_target_memcpy_rect"
// clang: 13 22
#include <string.h>

int main(int argc, char **argv) {
  static int x[24];
  int step = argc + 1, wrong = 0, *all = (int *)x;
  for (int e = 0; e < 24; e++) all[e] = 1;
#pragma omp target data map(to : x)
  {
    memset(x, 0, sizeof x);
#pragma omp target update from(x[0 : 3 : step])
  }
  for (int e = 0; e < 24; e++) wrong += all[e] != (e < 6 && e % 2 == 0);
  return wrong != 0;
}
