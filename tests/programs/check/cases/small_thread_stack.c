// A thread with a stack of 32 KiB, which offloads well without the checker, does so with it.
// says: "no findings"
#include <pthread.h>

static void *work(void *x) {
  int *value = x;
#pragma omp target map(value[0 : 1])
  value[0]++;
  return 0;
}

int main(void) {
  static int x;
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 32 << 10);
  pthread_t thread;
  pthread_create(&thread, &small, work, &x);
  pthread_join(thread, 0);
  return x != 1;
}
