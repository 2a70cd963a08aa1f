// A kernel gets its scalars, arrays and reduction, with no argument at all and with more than fit in registers.
// clang: 23
#include "../check.h"

int main(int argc, char **argv) {
  int weights[8] = {1, 2, 3, 4, 5, 6, 7, 8}, a = argc, b = 2, c = 3, d = 4, e = 5, on_host = 1;
  double factor = 0.5;
  for (int round = 0; round < 6; round++) {
    double total = 0;
#pragma omp target
    {}
#pragma omp target teams distribute parallel for map(tofrom : weights) reduction(+ : total) map(from : on_host)
    for (int i = 0; i < 8; i++) {
      total += factor * weights[i], weights[i] += a;
      if (i == 0) on_host = omp_is_initial_device() || b * c * d * e + round != 120 + round;
    }
    CHECK(!on_host && total == 18 + 4 * round && weights[7] == 9 + round);
  }
  CHECK(omp_get_gprivate_limit(omp_get_initial_device(), omp_access_cgroup) == 0);
}
