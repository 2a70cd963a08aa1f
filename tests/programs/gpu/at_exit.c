// Exit handlers can launch and read back, be they older or newer than the first offload, and so can destructor functions.
// A child of fork that leaves the GPU alone exits without a word.
// says: "late handler read 8" "early handler read 9" "destructor read 10"
// never-says: "error"
// clang: 19
#include <sys/wait.h>

#include "gpu.h"

static int data[4] = {7}, is_child;

static void count(const char *who) {
  if (is_child) return;
  int seen = 0;
#pragma omp target map(from : seen)
  seen = data[0] += ON_GPU;
  fprintf(stderr, "%s read %d\n", who, seen);
}

static void early(void) { count("early handler"); }
static void late(void) { count("late handler"); }
__attribute__((destructor)) static void last(void) { count("destructor"); }

int main(void) {
  atexit(early);
  CHECK(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) == NULL);
#pragma omp target enter data map(to : data)
  atexit(late);
  if ((is_child = fork() == 0)) exit(0);
  int status = 1;
  CHECK(wait(&status) > 0 && status == 0);
  return 0;
}
