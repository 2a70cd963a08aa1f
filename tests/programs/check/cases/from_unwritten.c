// Mistake: map(from:) overwrites the elements that the region did not write, and the host then reads one.
// exit: 23
// says: "uninitialised read" "with `map(tofrom: seen)`"
#include <stdio.h>
int main(void) {
  int seen[4] = {0};
  for (int d = 0; d < 4; d++) {
#pragma omp target device(d) map(from : seen) // <- here
    seen[d] = d + 1;
  }
  printf("%d\n", seen[0]);
}
