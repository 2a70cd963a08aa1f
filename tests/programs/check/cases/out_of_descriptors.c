// A finding is reported although the program has used up its file descriptors.
// exit: 23
// says: "stale on host"
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
static volatile double a[4096];
int main(void) {
#pragma omp target map(to : a)
  a[0] = 2;
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
  while (open("/dev/null", O_RDONLY) >= 0) {}
  printf("%g\n", a[0]);
}
