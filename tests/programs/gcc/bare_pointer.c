// A pointer that is in no clause reaches data that is present.
// flags: -fopenacc
// builds: pie
#include <stdlib.h>

int main(void) {
  double *a = calloc(8, sizeof *a);
#pragma acc enter data copyin(a[0 : 8])
#pragma acc kernels
  a[0] = 1;
#pragma acc parallel
  a[1] = 2;
  if (a[0] + a[1] != 0) return 1;
#pragma acc exit data copyout(a[0 : 8])
  return a[0] + a[1] != 3;
}
