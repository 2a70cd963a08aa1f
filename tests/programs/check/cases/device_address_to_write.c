// Mistake: a device address goes to a system call, as inside a transport that knows no devices. It must not just fail
// in silence.
// exit: 23
// says: "swapped devices"
#include <stdio.h>
#include <unistd.h>

int main(void) {
  int ends[2];
  double halo[100], *p = halo;
  if (pipe(ends)) return 2;
#pragma omp target data map(alloc : p[0:100])
  {
#pragma omp target
    for (int i = 0; i < 100; i++) p[i] = i;
#pragma omp target data use_device_ptr(p)
    printf("%zd\n", write(ends[1], p, sizeof halo)); // <- here
  }
  return 0;
}
