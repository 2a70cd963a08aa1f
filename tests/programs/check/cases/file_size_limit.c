// A file size limit of 1 MiB does not kill a program under the checker.
// says: "no findings"
#include <sys/resource.h>

int main(void) {
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20});
  int x = 0;
#pragma omp target map(x)
  x++;
  return x != 1;
}
