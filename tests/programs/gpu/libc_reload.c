// A library that prints can be closed and opened again, and leaves no thread behind.
// plugin: yes
// clang: 19
// says: "round 0 on 1" "round 4 on 1"
#ifdef PLUGIN
#include "libc.h"

void report(int round) {
#pragma omp target
  fprintf(stderr, "round %d on %d\n", round, ON_GPU);
}
#else
#include <sys/stat.h>

#include "gpu.h"

static int thread_count(void) {
  struct stat tasks;
  CHECK(stat("/proc/self/task", &tasks) == 0);
  return tasks.st_nlink - 2;
}

int main(int argc, char **argv) {
  int after_first = 0;
#pragma omp target
  ;
  for (int round = 0; round < 5; round++) {
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library != NULL);
    ((void (*)(int))dlsym(library, "report"))(round);
    dlclose(library);
    if (round == 0) after_first = thread_count();
  }
  // A thread that has been told to end takes its time.
  while (thread_count() > after_first) usleep(1000);
  return 0;
}
#endif
