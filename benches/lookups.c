// Random searches in a large resident table, as in Monte Carlo transport codes. The argument is the table's MiB.
#include <stdio.h>
#include <stdlib.h>

enum { MATERIALS = 12, WIDTH = 15, LOOKUPS = 4000000 };

int main(int count, char **words) {
  long rows = (count > 1 ? atol(words[1]) : 256) * (1 << 20) / ((WIDTH + 1) * sizeof(double));
  double *keys = malloc(rows * sizeof *keys), *table = malloc(rows * WIDTH * sizeof *table), weights[MATERIALS][WIDTH];
  int *winners = malloc(LOOKUPS * sizeof *winners);
  for (long i = 0; i < rows; i++) keys[i] = (double)i / rows;
  for (long i = 0; i < rows * WIDTH; i++) table[i] = i * 7919 % 1009;
  for (int i = 0; i < MATERIALS * WIDTH; i++) weights[i / WIDTH][i % WIDTH] = 1 + i % 5;

#pragma omp target teams distribute parallel for map(to : keys[0:rows], table[0:rows * WIDTH], weights)                \
    map(from : winners[0:LOOKUPS])
  for (int i = 0; i < LOOKUPS; i++) {
    double key = (i * 0x9e3779b97f4a7c15ull >> 11) * 0x1p-53;
    long low = 0;
    for (long high = rows; high - low > 1;) {
      long middle = (low + high) / 2;
      if (keys[middle] > key) high = middle;
      else low = middle;
    }
    const double *row = table + low * WIDTH, *weight = weights[i % MATERIALS];
    int best = 0;
    for (int j = 1; j < WIDTH; j++) best = row[j] * weight[j] > row[best] * weight[best] ? j : best;
    winners[i] = best;
  }

  long sum = 0;
  for (int i = 0; i < LOOKUPS; i++) sum += winners[i];
  printf("%ld\n", sum);
  return 0;
}
