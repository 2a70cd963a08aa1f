// What kernels do wrong.
#include "scenario.h"

// finds: "unmapped pointer" "`data`"
SCENARIO(bare_pointer) {
#pragma omp target enter data map(to : data[0:n]) if (!wrong)
#pragma omp target teams distribute parallel for // <- here
  for (int i = 0; i < n; i++)
    data[i] = i; // <- here
#pragma omp target exit data map(from : data[0:n])
}

// finds: "unmapped pointer" "through `mesh.values`" "at offset 8 in `mesh`"
SCENARIO(member_pointer) {
  struct { int n; double *values; } mesh = {n, data};
#pragma omp target data map(mesh) // <- here
  {
#pragma omp target enter data map(to : mesh.values[0:n]) if (!wrong)
#pragma omp target
    mesh.values[mesh.n - 1] = 1; // <- here
#pragma omp target exit data map(from : mesh.values[0:n]) if (!wrong)
  }
}

#pragma omp declare target
double *lookup;
#pragma omp end declare target

// needs: once
// finds: "unmapped pointer" "in `lookup`"
SCENARIO(global_pointer) {
  lookup = data;
#pragma omp target update to(lookup) if (wrong)
#pragma omp target data map(lookup[0:n]) if (!wrong)
#pragma omp target
  lookup[1] = 1; // <- here
}

// finds: "unmapped pointer" "`weights`, a null pointer"
SCENARIO(null_pointer) {
  double *weights = wrong ? NULL : data;
#pragma omp target data map(data[0:n])
#pragma omp target
  data[0] = weights[n / 4]; // <- here
}

// finds: "out of bounds" "writes past the end of `data`"
SCENARIO(write_one_above) {
#pragma omp target teams distribute parallel for map(data[0:n]) // <- here
  for (int i = 0; i < n + wrong; i++)
    data[i] = i; // <- here
}

// finds: "out of bounds" "reads past the end of `data`"
SCENARIO(read_one_above) {
  double sum = 0;
#pragma omp target parallel for num_threads(8) reduction(+ : sum) map(to : data[0:n]) // <- here
  for (int i = 0; i < n; i++)
    sum += data[i + wrong]; // <- here
  kept = sum;
}

// finds: "out of bounds" "reads before the start of `data`"
SCENARIO(read_one_below) {
#pragma omp target map(data[0:n])
  for (int i = n - 1; i >= !wrong; i--)
    data[i] += data[i - 1]; // <- here
}

// finds: "out of bounds" "writes before the start of `data`"
SCENARIO(write_below_section) {
#pragma omp target map(from : data[n / 2:n - n / 2])
  for (int i = n / 2 - wrong; i < n; i++)
    data[i] = i; // <- here
}

// finds: "out of bounds" "past the end of `data`"
SCENARIO(far_above) {
#pragma omp target map(data[0:n])
  data[wrong * (n + 3000000)] = 1; // <- here
}

// finds: "out of bounds" "before the start of `data`"
SCENARIO(far_below) {
#pragma omp target map(data[0:n])
  data[0] = data[1 - wrong * 3000000]; // <- here
}

// finds: "out of bounds" "`bytes`"
SCENARIO(one_byte_above) {
  char *bytes = (char *)data;
#pragma omp target map(from : bytes[0:n])
  {
    memset(bytes, 1, n + wrong); // <- here
    bytes[0] = 2;
  }
}

// finds: "out of bounds" "before the start of `data`"
SCENARIO(late_write_below) {
#pragma omp target map(data[0:n]) // <- here
  {
    for (int i = 0; i < 50000; i++) ((volatile double *)data)[0] = i;
    data[-wrong] = 1; // <- here
  }
}

// finds: "uninitialised read" "`data`" "map(from: data[0:n])"
SCENARIO(from_only) {
#pragma omp target teams distribute parallel for map(from : data[0:n]) // <- here
  for (int i = 0; i < n; i++)
    data[i] = wrong ? data[i] + 1 : 1; // <- here
}

// finds: "uninitialised read" "`cells`"
SCENARIO(one_element_unwritten) {
  int *cells = (int *)data, sum = 0;
#pragma omp target data map(alloc : cells[0:n]) // <- here
  {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < n; i++)
      if (!wrong || i != n / 2) cells[i] = i % 7;
#pragma omp target teams distribute parallel for reduction(+ : sum)
    for (int i = 0; i < n; i++)
      sum += cells[i]; // <- here
  }
  kept = sum;
}

// finds: "uninitialised read" "`data`"
SCENARIO(last_unwritten_in_same_kernel) {
  double sum = 0;
#pragma omp target map(alloc : data[0:n]) map(sum)
  {
    for (int i = 0; i < n - wrong; i++) data[i] = i;
    for (int i = 0; i < n; i++)
      sum += data[i]; // <- here
  }
  kept = sum;
}

// finds: "uninitialised read" "add `target update to(data[0:n])`"
SCENARIO(written_only_on_host) {
  double last;
#pragma omp target data map(alloc : data[0:n])
  {
    for (int i = 0; i < n; i++) data[i] = i;
#pragma omp target update to(data[0:n]) if (!wrong)
#pragma omp target map(from : last)
    last = data[n - 1]; // <- here
  }
  kept = last;
}

// The gap is in one place only, so it is no padding.
// needs: once
// finds: "uninitialised read" "`cells`"
SCENARIO(gap_is_copied) {
  double cells[64], copy[64];
#pragma omp target data map(alloc : cells)
  {
#pragma omp target
    for (int i = 0; i < 64; i++)
      if (!wrong || i != n) cells[i] = i;
#pragma omp target map(from : copy)
    for (int i = 0; i < 64; i++) copy[i] = cells[i];
  }
}

// needs: once
// finds: "uninitialised read" "`count`"
SCENARIO(counted_under_a_condition) {
  int count = 0;
#pragma omp target data map(to : count) if (!wrong)
#pragma omp target map(from : count) map(to : data[0:n])
  count = data[1] == 0 ? count + 1 : count;
}

// finds: "use after free" "`data` after its mapping has ended"
SCENARIO(device_pointer_outlives_mapping) {
#pragma omp target enter data map(to : data[0:n])
  double *alias = omp_get_mapped_ptr(data, omp_get_default_device());
#pragma omp target exit data map(release : data[0:n]) if (wrong) // <- here
#pragma omp target is_device_ptr(alias)
  alias[n / 2] = alias[0]; // <- here
#pragma omp target exit data map(release : data[0:n])
}
