// One side reads what the other has changed.
#include "scenario.h"
#include <fcntl.h>
#include <unistd.h>

static double sum_on_device(const double *data, int n) {
  double sum = 0;
#pragma omp target parallel for num_threads(6) reduction(+ : sum) map(to : data[0:n])
  for (int i = 0; i < n; i++) sum += data[i];
  return sum;
}

// finds: "stale on device" "`data`" "target update to(data[0:n])"
SCENARIO(one_element_changed) {
  double sum = 0;
#pragma omp target data map(to : data[0:n]) // <- here
  {
    data[n / 2] = 1;
#pragma omp target update to(data[n / 2:1]) if (!wrong)
#pragma omp target map(sum)
    for (int i = 0; i < n; i++)
      sum += data[i]; // <- here
  }
  kept = sum;
}

// finds: "stale on device" "`data`"
SCENARIO(update_one_short) {
#pragma omp target enter data map(to : data[0:n]) // <- here
  kept = sum_on_device(data, n);
  for (int i = 0; i < n; i++) data[i] = i + 1;
#pragma omp target update to(data[0:n - wrong])
  kept = sum_on_device(data, n);
#pragma omp target exit data map(delete : data[0:n])
}

// The twin reads only the neighbour of what has changed.
// finds: "stale on device" "`data`"
SCENARIO(neighbour_changed) {
  double seen;
#pragma omp target data map(to : data[0:n])
  {
    data[n - 1] = 1;
#pragma omp target map(from : seen)
    seen = data[n - 2 + wrong]; // <- here
  }
  kept = seen;
}

// The host writes the value that it had before, so only the write itself tells.
// needs: keys
// finds: "stale on device" "`data`"
SCENARIO(reset_not_sent) {
#pragma omp target data map(data[0:n])
  for (int round = 0; round < 2; round++) {
    *(volatile double *)data = 0;
#pragma omp target update to(data[0:1]) if (!wrong)
#pragma omp target
    data[0] += 1; // <- here
  }
}

// finds: "stale on device" "the host has written it here"
SCENARIO(place_of_the_change) {
  static _Alignas(4096) double page[512];
#pragma omp target data map(to : page)
  {
    page[n % 512] = 1; // <- here
#pragma omp target map(to : page) map(from : data[0:1])
    data[0] = page[(n + !wrong) % 512];
  }
}

#pragma omp declare target
double coefficients[1500];
// It differs between the two sides from the start.
const char *unit = "metres";
#pragma omp end declare target

// finds: "stale on device" "declare target(coefficients)"
SCENARIO(global_changed) {
  coefficients[n % 1500] = 7;
#pragma omp target update to(coefficients) if (!wrong)
#pragma omp target map(from : data[0:1])
  data[0] = coefficients[n % 1500] + unit[0]; // <- here
}

// finds: "stale on device" "`data`"
SCENARIO(changed_by_other_device) {
#pragma omp target data map(to : data[0:n]) device(1)
  {
#pragma omp target map(data[0:n]) device(0)
    data[n - 1] = 5;
#pragma omp target update to(data[0:n]) device(1) if (!wrong)
    double last;
#pragma omp target device(1) map(from : last)
    last = data[n - 1]; // <- here
  }
}

// finds: "stale on device" "`data`"
SCENARIO(changed_by_system_call) {
  int ends[2];
  double value = 3, seen;
  assert(!pipe(ends) && write(ends[1], &value, sizeof value) == sizeof value);
#pragma omp target data map(to : data[0:n])
  {
    assert(read(ends[0], data + n - 1, sizeof value) == sizeof value);
#pragma omp target update to(data[0:n]) if (!wrong)
#pragma omp target map(from : seen)
    seen = data[n - 1]; // <- here
  }
}

// finds: "stale on host" "`data`" "map(to: data[0:n])"
SCENARIO(never_copied_back) {
#pragma omp target data map(to : data[0:n]) // <- here
  {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < n; i++) data[i] = i + 1;
#pragma omp target update from(data[0:n]) if (!wrong)
  }
  printf("%d elements\n", n);
  kept = data[n / 2]; // <- here
}

// finds: "stale on host" "`data`" "were not copied back"
SCENARIO(all_but_one_copied_back) {
  double sum = 0;
#pragma omp target enter data map(to : data[0:n]) // <- here
#pragma omp target
  for (int i = 0; i < n; i++) data[i] = i + 1;
#pragma omp target exit data map(from : data[0:n - wrong]) // <- here
  for (int i = 0; i < n; i++)
    sum += data[i]; // <- here
  kept = sum;
}

// finds: "stale on host" "`data`" "target update from(data[0:n])" "seen 5 times"
SCENARIO(read_while_resident) {
#pragma omp target data map(data[0:n])
  for (int round = 0; round < 5; round++) {
#pragma omp target map(data[0:n])
    data[n - 1] += 1;
#pragma omp target update from(data[n - 1:1]) if (!wrong)
    kept = data[n - 2];
    kept = data[n - 1]; // <- here
  }
}

// needs: keys
// finds: "stale on host" "`total`"
SCENARIO(local_scalar) {
  int total = 0;
#pragma omp target data map(total)
  {
#pragma omp target map(total)
    total = n;
#pragma omp target update from(total) if (!wrong)
    printf("%d\n", total); // <- here
  }
}

// finds: "stale on host" "declare target(coefficients)"
SCENARIO(global_not_copied_back) {
#pragma omp target
  coefficients[n % 1500] = 9;
#pragma omp target update from(coefficients) if (!wrong)
  kept = coefficients[n % 1500]; // <- here
}

// The twin overwrites its copy first, with the values that it had.
// needs: keys
// finds: "stale on host" "`data`"
SCENARIO(read_by_threads) {
  double sum = 0;
#pragma omp target map(to : data[0:n])
  data[n - 1] = 1;
  if (!wrong) {
#pragma omp parallel for num_threads(6)
    for (int i = 0; i < n; i++) data[i] = 0;
  }
#pragma omp parallel for num_threads(6) reduction(+ : sum)
  for (int i = 0; i < n; i++)
    sum += data[i]; // <- here
  kept = sum;
}

// finds: "stale on host" "`data`"
SCENARIO(read_by_memcpy) {
  static double copy[LONGEST];
#pragma omp target map(to : data[0:n])
  data[n / 2] = wrong;
  memcpy(copy, data, n * sizeof *data); // <- here
  kept = copy[n / 2];
}

// finds: "stale on host" "`data`"
SCENARIO(read_by_system_call) {
  int file = open("/dev/null", O_WRONLY);
#pragma omp target map(to : data[0:n])
  data[n - 1] = 1;
  size_t len = (n - !wrong) * sizeof *data;
  assert(write(file, data, len) == len); // <- here
}
