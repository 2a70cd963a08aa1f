// Correct: a region calls a shared library's declare target function, which reads a variable that the library has
// updated on the device.
// plugin: yes
// says: "no findings"
#include <dlfcn.h>
#include <stdio.h>

#ifdef PLUGIN
#pragma omp begin declare target
double gain = 1;
double amplify(double x) { return gain * x; }
#pragma omp end declare target

void set_gain(double value) {
  gain = value;
#pragma omp target update to(gain)
}
#else
#pragma omp begin declare target
__attribute__((weak)) double amplify(double);
#pragma omp end declare target

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
  if (!library) return 2;
  ((void (*)(double))dlsym(library, "set_gain"))(3);
  double out = 0;
#pragma omp target map(from : out)
  out = amplify(2);
  printf("%g\n", out);
  return out != 6;
}
#endif
