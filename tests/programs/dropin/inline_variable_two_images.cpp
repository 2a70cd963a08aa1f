// A header's declare target variable, used by a program and by its library, is one variable on the device too.
// plugin: yes
// link-flags: -rdynamic
#include <dlfcn.h>
#pragma omp begin declare target
inline int level = 1;
#pragma omp end declare target
#ifdef PLUGIN
extern "C" int library_reads() {
  int got = 0;
#pragma omp target map(from : got)
  got = level;
  return got;
}
#else
int main(int, char **argv) {
  auto library_reads = (int (*)())dlsym(dlopen(argv[1], RTLD_NOW), "library_reads");
  level = 7;
#pragma omp target update to(level)
  level = 99;
  int got = 0;
#pragma omp target map(from : got)
  got = level;
  int theirs = library_reads();
  return got != 7 || theirs != 7;
}
#endif
