// The loop's function has no pointer to its arrays, and swaps the containers.
#include <cstdio>
#include <vector>

static void smooth(const double *from, double *to, int count) {
#pragma omp target teams distribute parallel for map(to : from[0:count]) map(tofrom : to[0:count])
  for (int i = 1; i < count - 1; i++) to[i] = (from[i - 1] + from[i] + from[i + 1]) / 3;
}

int main(int argc, char **) {
  int n = 1000 * argc;
  std::vector<double> heat(n, 1.0), next(n, 1.0);
  heat[n / 2] = 1000;
  for (int step = 0; step < 201; step++) {
    smooth(heat.data(), next.data(), n);
    std::swap(heat, next);
    if (step % 67 == 0) printf("%a\n", heat.at(n / 2));
  }
  printf("%a\n", heat[n / 2]);
}
