// With -g, the clause's text gives the step that clang's records leave out, so the named rows move.
#include <string.h>

int main(int argc, char **argv) {
  static int m[6][4];
  int wrong = 0, *all = (int *)m;
  for (int e = 0; e < 24; e++) all[e] = 1;
#pragma omp target data map(to : m)
  {
    memset(m, 0, sizeof m);
#pragma omp target update from(m[1 : 2 : 2][0 : 3])
  }
  for (int e = 0; e < 24; e++) wrong += all[e] != ((e / 4 == 1 || e / 4 == 3) && e % 4 < 3);
  return wrong != 0;
}
