// Under the checker, the usual loop that waits for all children ends.
// says: "no findings"
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
  int x = 0;
#pragma omp target map(x)
  x = 1;
  if (fork() == 0) _exit(0);
  alarm(5);
  while (wait(0) > 0) {}
}
