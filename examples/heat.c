// Heat spreading through a square plate whose edges are held at zero, by explicit finite differences.
//
// The plate starts as one sine hump, which keeps its shape and fades at a known rate, so the result can be checked.
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 129, CELLS = SIDE * SIDE, STEPS = 20000, REPORTS = 5 };

// The time step, in units of the cell's area over the diffusivity. Above 0.25 the scheme is unstable.
static const double RATE = 0.2;

static void step(const double *now, double *next) {
#pragma omp target teams distribute parallel for
  for (int y = 1; y < SIDE - 1; y++)
    for (int at = y * SIDE + 1; at < (y + 1) * SIDE - 1; at++)
      next[at] = now[at] + RATE * (now[at - 1] + now[at + 1] + now[at - SIDE] + now[at + SIDE] - 4 * now[at]);
}

static double hottest(const double *plate) {
  double most = 0;
#pragma omp target teams distribute parallel for reduction(max : most)
  for (int at = 0; at < CELLS; at++) most = plate[at] > most ? plate[at] : most;
  return most;
}

static int fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  return 1;
}

int main(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  if (on_host) return fail("the regions ran on the host, not on a device");

  const double angle = M_PI / (SIDE - 1), fading = 1 - 8 * RATE * pow(sin(angle / 2), 2);
  double *a = calloc(CELLS, sizeof *a), *b = calloc(CELLS, sizeof *b), error = 0;
  if (!a || !b) return fail("there is not enough memory");
  for (int y = 1; y < SIDE - 1; y++)
    for (int x = 1; x < SIDE - 1; x++) a[y * SIDE + x] = 100 * sin(angle * x) * sin(angle * y);

  double start = omp_get_wtime();
#pragma omp target data map(to : a[:CELLS], b[:CELLS])
  for (int done = 2; done <= STEPS; done += 2) {
    step(a, b);
    step(b, a);
    if (done % (STEPS / REPORTS) == 0) {
      double found = hottest(a), exact = 100 * pow(fading, done);
      printf("step %5d: the centre is at %7.3f degrees (exact: %7.3f)\n", done, found, exact);
      error = fmax(error, fabs(found - exact));
    }
  }
  printf("%d steps on device %d of %d in %.2f s\n", STEPS, omp_get_default_device(), omp_get_num_devices(),
         omp_get_wtime() - start);
  free(a);
  free(b);
  return error < 1e-6 ? 0 : fail("the result is wrong");
}
