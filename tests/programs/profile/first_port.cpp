// Pointers are swapped on each pass, and the host reads the data through its container.
#include <cstdio>
#include <utility>
#include <vector>

static void sweep(const double *in, double *out, double *sums, int count) {
#pragma omp target teams distribute parallel for map(to : in[0:count]) map(from : out[0:count]) map(sums[0:count])
  for (int i = 0; i < count; i++) sums[i] += out[i] = (in[i] + in[(i + 1) % count]) / 3;
}

int main(int argc, char **) {
  int n = 1000 * argc;
  std::vector<double> totals(n);
  double *now = new double[n], *next = new double[n], *sums = totals.data();
  for (int i = 0; i < n; i++) now[i] = i;
  for (int step = 0; step < 101; step++) {
    sweep(now, next, sums, n);
    std::swap(now, next);
    if (step % 50 == 0) printf("%a\n", totals[7]);
  }
  printf("%a %a\n", now[5], sums[5]);
}
