// A program that is killed has not been checked to its end, and the report does not call it clean.
// exit: 143
// says: "SIGTERM"
// never-says: "no findings"
#include <signal.h>

int main(void) {
  int x = 0;
#pragma omp target map(x)
  x++;
  raise(SIGTERM);
}
