// Correct: the C library, whose code has no checks, writes over stale and unwritten device memory that is then read.
// says: "no findings"
#include <math.h>
#include <stdio.h>

int main(int argc, char **argv) {
  double whole[64] = {0}, sum = 0;
  char text[32];
#pragma omp target data map(to : whole) map(from : text)
  {
    for (int i = 0; i < 64; i++) whole[i] = -1;
#pragma omp target map(sum)
    {
      double (*volatile split)(double, double *) = modf;
      for (int i = 0; i < 64; i++) split(i + 1.5, &whole[i]);
      for (int i = 0; i < 64; i++) sum += whole[i];
      snprintf(text, sizeof text, "%g", sum);
      sum += text[0];
    }
  }
  return sum != 2080 + '2' || text[3] != '0';
}
