// Shared by programs.c, overhead.c and scaling.c.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(int holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "wrong: %s\n", what);
    exit(1);
  }
}

static void require_device(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  require(!on_host, "regions run on a device");
}

// The numbers below `count`, in the same random order on every run.
static int *shuffled(int count) {
  int *order = malloc(count * sizeof *order);
  uint64_t seed = 1;
  for (int i = 0; i < count; i++) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    int j = (seed >> 33) % (i + 1);
    order[i] = j == i ? i : order[j];
    order[j] = i;
  }
  return order;
}

typedef struct {
  int len;
  double *data;
} Row;
#pragma omp declare mapper(Row r) map(r, r.data[:r.len])

static Row *zero_rows(long count) {
  Row *rows = malloc(count * sizeof *rows);
  for (long i = 0; i < count; i++) rows[i] = (Row){8, calloc(8, sizeof(double))};
  return rows;
}
