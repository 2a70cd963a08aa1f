// A library that is opened later gets a device copy, and a fresh one each time.
// flags: -fopenmp
// plugin: opened
#ifdef PLUGIN
#pragma omp declare target
static int calls;
#pragma omp end declare target

int count(void) {
  int seen;
#pragma omp target map(from : seen)
  seen = ++calls;
  return seen + 100 * calls;
}
#else
#include <dlfcn.h>
#include <omp.h>

int main(int, char **argv) {
  for (int round = 0; round < 2; round++) {
    if (omp_get_num_devices() != 4) return 1;
    void *plugin = dlopen(argv[1], RTLD_NOW);
    int (*count)(void) = dlsym(plugin, "count");
    if (count() != 1 || count() != 2) return 2;
    dlclose(plugin);
  }
}
#endif
