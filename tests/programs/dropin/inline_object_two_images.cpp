// Kernels of two images take turns with one inline object, and each image's destructor frees only what its own made.
// plugin: yes
// link-flags: -rdynamic
// clang: 19
#include "../check.h"
#include <dlfcn.h>

#pragma omp begin declare target
struct Tally {
  int *count = (int *)calloc(1, sizeof(int)), visits = 0;
  ~Tally() { free(count); }
};
inline Tally tally;
#pragma omp end declare target

static int visit() {
  int seen;
#pragma omp target map(from : seen)
  seen = 100 * ++*tally.count + ++tally.visits;
  return seen;
}

#ifdef PLUGIN
extern "C" int visit_in_library() { return visit(); }
#else
int main(int, char **argv) {
  for (int round = 0; round < 2; round++) {
    void *library = dlopen(argv[1], RTLD_NOW);
    auto other = (int (*)())dlsym(library, "visit_in_library");
    CHECK(visit() == 101 * (3 * round + 1) && other() == 101 * (3 * round + 2) && visit() == 101 * (3 * round + 3));
    dlclose(library);
  }
  CHECK(tally.visits == 0);
}
#endif
