// The first construct of a library is deferred, and waited for while the library is still being opened.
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
#else
int main(int argc, char **argv) {
  int ran = 0;
#pragma omp target map(ran)
  ran = 1;
  CHECK(ran && *(int *)dlsym(dlopen(argv[1], RTLD_NOW), "on_device"));
}
#endif
