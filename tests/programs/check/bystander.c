// A program without OpenMP that a checked script starts. It uses what the checker stands in front of, at awkward times.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void allocate(void) { free(malloc(100)); }

static void *identity(void *value) { return value; }

// Earlier than the checker's own, so these run while it holds its locks.
static void register_early(void) { pthread_atfork(allocate, allocate, allocate); }
__attribute__((section(".preinit_array"), used)) static void (*early)(void) = register_early;

int main(void) {
  void *first = malloc(8), *aligned, *result;
  assert(!dlopen("libabsent.so", RTLD_NOW));
  errno = EDOM;
  free(first);
  free(realloc(calloc(3, 5), 99));
  free(aligned_alloc(64, 64));
  free(memalign(64, 1));
  free(valloc(1));
  assert(!posix_memalign(&aligned, 64, 1) && errno == EDOM);
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, identity, aligned) && !pthread_join(thread, &result) && result == aligned);
  assert(dlerror());
  int status;
  if (fork() == 0) _exit(5);
  assert(wait(&status) > 0 && WEXITSTATUS(status) == 5);
}
