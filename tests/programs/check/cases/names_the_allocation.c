// Mistake: an array is left out of the data region. The kernel knows it by another name, so its allocation is shown.
// exit: 23
// says: "unmapped pointer" "`field`" "the data was allocated here" "the check is incomplete"
#include <stdlib.h>

static void allocate(double **array, int n) {
  *array = calloc(n, sizeof **array);
}

static void clear(double *field, int n) {
#pragma omp target
  for (int i = 0; i < n; i++) field[i] = 0;
}

int main(void) {
  double *energy, *density;
  allocate(&energy, 500);
  allocate(&density, 500); // <- here
#pragma omp target data map(energy[0:500])
  {
    clear(energy, 500);
    clear(density, 500);
  }
}
