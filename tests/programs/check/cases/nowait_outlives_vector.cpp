// Mistake: a vector ends before the deferred region that maps it has started, so the region maps and writes back dead
// heap storage.
// exit: 23
// says: "free"
// never-says: "section too long"
#include <unistd.h>
#include <vector>

int main() {
  int gate = 0;
#pragma omp target nowait depend(out : gate)
  usleep(200000);
  {
    std::vector<double> work(3000, 1.0);
    double *w = work.data();
#pragma omp target nowait depend(in : gate) map(tofrom : w[0:3000]) // <- here
    for (int i = 0; i < 3000; i++) w[i] *= 2;
  }
#pragma omp taskwait
  return 0;
}
