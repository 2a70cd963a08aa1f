// The checker finds a missing `update self`, and advises in OpenACC's words.
// flags: -fopenacc
// under: check
// exit: 23
// says: "stale on host" "#pragma acc update self(field[0:400])"
// never-says: "target"
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  double *field = calloc(400, sizeof *field);
#pragma acc data copyin(field[0 : 400])
  {
#pragma acc parallel loop present(field[0 : 400])
    for (int i = 0; i < 400; i++) field[i] = i + 1;
    printf("%g\n", field[9]); // <- here
  }
}
