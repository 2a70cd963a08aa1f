// A library waits for its deferred constructs while it is being opened or closed, and so while the loader is locked.
// plugin: yes
#include "../check.h"
#include <dlfcn.h>

#ifdef PLUGIN
int on_device;

__attribute__((constructor)) static void start(void) {
#pragma omp target enter data map(to : on_device) depend(out : on_device) nowait
#pragma omp target map(always, from : on_device) depend(inout : on_device) nowait
  on_device = !omp_is_initial_device();
#pragma omp taskwait
}

void leave_pending(void) {
#pragma omp target map(always, from : on_device) device(1) nowait
  on_device = 2 * !omp_is_initial_device();
}

__attribute__((destructor)) static void stop(void) {
#pragma omp taskwait
  CHECK(on_device == 2);
}
#else
int main(int argc, char **argv) {
  int ran = 0;
#pragma omp target map(ran)
  ran = 1;
  for (int round = 0; round < 5; round++) {
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(ran && *(int *)dlsym(library, "on_device"));
    ((void (*)(void))dlsym(library, "leave_pending"))();
    dlclose(library);
  }
}
#endif
