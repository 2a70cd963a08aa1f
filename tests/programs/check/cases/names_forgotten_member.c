// A struct member that is left out between two mapped ones is the thing reported; the correctly mapped `result` is not
// blamed.
// exit: 23
// says: "reads `mesh.y`" "add `map(to: mesh.y[0:n])`" "1 error"
// never-says: "in `result`" "reads `mesh.x"
#include <stdlib.h>

struct Mesh { double *x, *y, *z; };

int main(void) {
  int n = 100;
  struct Mesh mesh = {calloc(n, 8), calloc(n, 8), calloc(n, 8)};
  double *result = malloc(n * 8);
#pragma omp target teams distribute parallel for map(to : mesh.x[0:n]) map(to : mesh.z[0:n]) map(from : result[0:n])
  for (int i = 0; i < n; i++) result[i] = mesh.x[i] + mesh.y[i] + mesh.z[i]; // <- here
  return 0;
}
