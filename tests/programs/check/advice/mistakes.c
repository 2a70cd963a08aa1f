// Each function has one mistake. With the advice of every finding applied, the program is right and has no finding.
// Clauses are spelled as findings quote them, and each statement that advice refers to has a line of its own.
#include <stdlib.h>

enum { N = 700 };
static int wrong;

#define FILL(a, value)                                                                                                 \
  for (int i = 0; i < N; i++) (a)[i] = (value)

static double *zeroes(void) { return calloc(N, sizeof(double)); }

__attribute__((noinline)) static void update_from_missing(double *u, double *v) {
#pragma omp target data map(to: u[0:N], v[0:N])
  {
#pragma omp target
    FILL(u, v[i] = 1);
    wrong += u[N - 1] + v[N - 1] != 2;
  }
}

__attribute__((noinline)) static void update_to_missing(double *forcing) {
  double seen;
#pragma omp target data map(to: forcing[0:N])
  {
    forcing[9] += 2;
#pragma omp target map(from: seen)
    seen = forcing[9];
  }
  wrong += seen != 2;
}

__attribute__((noinline)) static void updates_too_short(double *in, double *out) {
#pragma omp target data map(to: in[0:N], out[0:N])
  {
    FILL(in, 3);
#pragma omp target update to(in[0:N / 2])
#pragma omp target
    FILL(out, in[i] + 1);
#pragma omp target update from(out[0:N / 4])
    wrong += out[N - 1] != 4;
  }
}

__attribute__((noinline)) static void updates_reversed(double *received, double *sent) {
#pragma omp target data map(to: received[0:N], sent[0:N])
  {
    FILL(received, 5);
#pragma omp target update from(received[0:N])
#pragma omp target
    FILL(sent, received[i] + 1);
#pragma omp target update to(sent[0:N])
    wrong += sent[7] != 6;
  }
}

__attribute__((noinline)) static void map_types_wrong(double *sums, double *result, double *half) {
#pragma omp target map(from: sums[0:N]) map(to: result[0:N])
  FILL(result, sums[i] += 7);
  wrong += result[3] != 7;
#pragma omp target map(from: half[0:N])
  half[0] = 1;
  wrong += half[N - 1] != 0;
}

__attribute__((noinline)) static void exit_copies_nothing(double *field) {
#pragma omp target enter data map(to: field[0:N])
#pragma omp target
  FILL(field, 8);
#pragma omp target exit data map(release: field[0:N])
  wrong += field[1] != 8;
}

__attribute__((noinline)) static void member_changed(void) {
  static struct { int steps; double dt, limit; } settings;
  double seen;
#pragma omp target data map(to: settings)
  {
    settings.dt = 9;
#pragma omp target map(from: seen)
    seen = settings.dt;
  }
  wrong += seen != 9;
}

__attribute__((noinline)) static void scalar_not_mapped(double *weights) {
  double total = 0;
#pragma omp target map(to: weights[0:N])
  for (int i = 0; i < N; i++) total += weights[i] + 1;
  wrong += total != N;
}

__attribute__((noinline)) static void wait_missing(double *late) {
#pragma omp target nowait map(tofrom: late[0:N])
  FILL(late, 10);
  wrong += late[0] != 10;
#pragma omp taskwait
}

__attribute__((noinline)) static void exit_missing(void) {
  double *ring = zeroes();
#pragma omp target enter data map(to: ring[0:N])
  free(ring);
}

__attribute__((noinline)) static void pointer_not_mapped(int n) {
  struct { int count; double *values; } mesh = {n, zeroes()};
#pragma omp target map(mesh)
  FILL(mesh.values, 11);
  wrong += mesh.values[2] != 11;
}

int main(void) {
  update_from_missing(zeroes(), zeroes());
  update_to_missing(zeroes());
  updates_too_short(zeroes(), zeroes());
  updates_reversed(zeroes(), zeroes());
  map_types_wrong(zeroes(), zeroes(), zeroes());
  exit_copies_nothing(zeroes());
  member_changed();
  scalar_not_mapped(zeroes());
  wait_missing(zeroes());
  exit_missing();
  pointer_not_mapped(N);
  return wrong;
}
