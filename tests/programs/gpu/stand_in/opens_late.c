// Uses a CPU device, and then runs the `main` of the library that it is given.
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>

int main(int argc, char **argv) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  fprintf(stderr, "started\n");
  int (*theirs)(int, char **) = dlsym(dlopen(argv[1], RTLD_NOW), "main");
  return on_host || theirs(1, argv);
}
