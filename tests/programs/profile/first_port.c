// Each region maps what it needs. The host reads some arrays between them, and writes others.
#include <stdio.h>
#include <stdlib.h>

struct mesh {
  int cells;
  double *weight;
};

static void relax(const double *in, const double *factor, const double *force, double *out, int count) {
#pragma omp target teams distribute parallel for map(to : in[0:count], factor[0:count], force[0:64]) \
    map(from : out[0:count])
  for (int i = 0; i < count; i++) out[i] = factor[i] * (in[i] + in[(i + 1) % count]) + force[i % 64];
}

static void copy(const double *from, double *to, double *edge, int count) {
#pragma omp target teams distribute parallel for map(to : from[0:count]) map(from : to[0:count]) map(edge[0:64])
  for (int i = 0; i < count; i++) {
    to[i] = from[i];
    if (i < 64) edge[i] += from[i];
  }
}

static double total(const double *values, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += values[i];
  return sum;
}

int main(int argc, char **argv) {
  int n = 4096 << argc;
  double *heat = malloc(n * sizeof *heat), *next = malloc(n * sizeof *next), force[64], edge[64] = {0};
  struct mesh mesh = {n, malloc(n * sizeof(double))};
  for (int i = 0; i < n; i++) heat[i] = i % 17, mesh.weight[i] = 0.4 + i % 3 * 0.05;

  for (int step = 0; step < 60; step++) {
    for (int i = 0; i < 64; i++) force[i] = step + i;
    relax(heat, mesh.weight, force, next, n);
    copy(next, heat, edge, n);
    edge[step] = 0;
    if (step % 20 == 0)
      printf("%d: %a\n", step, total(heat, n));
  }
  printf("%a %a %a\n", total(heat, n), total(next, n), total(edge, 64));
}
