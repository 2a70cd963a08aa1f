// A program with several runs, of which its argument chooses one.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "wrong: %s\n", #condition), exit(2)))
#define RUN(function) {#function, function}

// Only a device has a copy of its own.
static void require_device(void) {
  int probe = 0;
#pragma omp target map(to : probe)
  probe = 1;
  CHECK(probe == 0);
}

#define RUNS(...)                                                                                                      \
  int main(int count, char **arguments) {                                                                              \
    struct {                                                                                                           \
      const char *name;                                                                                                \
      void (*function)(void);                                                                                          \
    } runs[] = {__VA_ARGS__}, *run = runs;                                                                             \
    require_device();                                                                                                  \
    while (strcmp(run->name, arguments[1]) != 0) run++;                                                                \
    run->function();                                                                                                   \
    return 0;                                                                                                          \
  }
