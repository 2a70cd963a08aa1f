// Mistake: a mapper only allocates a member that a kernel reads. The advice must not name the mapper's own variable,
// which is not in scope.
// exit: 23
// says: "uninitialised read" "add `target update to(inlet.limit)`" "1 error"
// never-says: "update to(self)"
#include <stdio.h>

struct pump { int rate, limit; };
#pragma omp declare mapper(struct pump self) map(to : self.rate) map(alloc : self.limit)

int main(void) {
  struct pump inlet = {3, 9};
  int spare = 0;
#pragma omp target data map(tofrom : inlet)
  {
    inlet.limit = 12;
#pragma omp target map(from : spare)
    spare = inlet.limit - inlet.rate; // <- here
  }
  printf("%d\n", spare);
  return 0;
}
