// A static object that never offloaded before can launch and read back in its destructor, while the GPU's own objects live.
// says: "counted 8"
#include "gpu.h"

#pragma omp declare target
volatile int increment;

struct Lifetime {
  Lifetime() { increment = ON_GPU; }
  ~Lifetime() { increment = 0; }
} lifetime;
#pragma omp end declare target

static int hits[4];

static struct Summary {
  ~Summary() {
#pragma omp target
    hits[2] += increment;
#pragma omp target exit data map(from : hits)
    fprintf(stderr, "counted %d\n", hits[2]);
  }
} summary;

int main() {
#pragma omp target enter data map(to : hits)
#pragma omp target
  hits[2] = 7 * ON_GPU;
  return 0;
}
