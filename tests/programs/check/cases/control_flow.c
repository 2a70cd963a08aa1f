// A kernel is checked through a switch, a call through a pointer and recursion, long after its first accesses.
// exit: 23
// says: "reads before the start of `cells`" "called from" "1 error"
#include <stdio.h>

#pragma omp begin declare target
__attribute__((noinline)) static long descend(const long *cells, int at, int last) {
  return at < last ? 0 : cells[at] + 3 * descend(cells, at - 1, last) % 1000; // <- here
}
static long (*volatile through)(const long *, int, int) = descend;
#pragma omp end declare target

int main(int argc, char **argv) {
  static long cells[100];
  long sum = 0;
#pragma omp target map(to : cells) map(sum)
  for (int i = 0; i < 100000 * argc; i++) {
    switch (i % 7) {
    case 0: sum += cells[i % 100]; break;
    case 1: sum ^= i; break;
    case 2: sum += through(cells, 9, 0); break;
    case 3: sum -= 2 * i; break;
    case 4: sum += through(cells, 5, -(i > 99990)); break;
    case 5: sum /= 3; break;
    }
  }
  printf("%ld\n", sum);
}
