// OpenMP's constructs and routines act on a device with its own copy of the data and of the declare target variables.
// flags: -fopenmp -fno-builtin-omp_is_initial_device
#include <assert.h>
#include <omp.h>
#include <stdlib.h>

#pragma omp declare target
int scale = 2, table[4] = {1, 2, 3, 4};
#pragma omp end declare target
int linked[4];
#pragma omp declare target link(linked)
static const int constants[3] = {5, 6, 7};

#pragma omp declare target
__attribute__((noipa)) static int last_linked(void) { return linked[3]; }
#pragma omp end declare target

static void separate_memory(void) {
  int values[100], sum = 0;
  for (int i = 0; i < 100; i++) values[i] = 1;
#pragma omp target data map(to : values)
  {
    values[0] = 1000, scale = 1000;
#pragma omp target teams distribute parallel for reduction(+ : sum) map(sum)
    for (int i = 0; i < 100; i++) sum += scale * values[i];
  }
  assert(sum == 200);
}

static void variables(void) {
  int seen = 0;
  scale = 7, linked[3] = 30;
#pragma omp target update to(scale)
#pragma omp target map(seen) map(to : linked) map(tofrom : constants)
  seen = scale + last_linked() + constants[1], table[1] = 20;
  assert(seen == 43 && table[1] == 2);
#pragma omp target device(1) map(seen)
  seen = scale + table[1] + 100 * omp_get_device_num() + 1000 * omp_is_initial_device();
  assert(seen == 104);
#pragma omp target update from(table)
  assert(table[1] == 20);
}

static void members(void) {
  struct { int n; double *data; } row = {8, calloc(8, sizeof(double))};
  double *host = row.data;
#pragma omp target enter data map(to : row, row.data[2 : 4])
  for (int round = 0; round < 20; round++) {
#pragma omp target
    row.data[3] += round;
  }
  assert(row.data[3] == 0);
#pragma omp target exit data map(from : row, row.data[2 : 4])
  assert(row.data == host && host[3] == 190 && !omp_target_is_present(&row, 0));
}

static void tasks(void) {
  int value = 1, order = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp task depend(out : order) shared(value)
    value = 2;
#pragma omp target enter data map(to : value) nowait depend(inout : order)
    for (int step = 1; step <= 3; step++) {
      int digits[2] = {step, 10};
#pragma omp target map(alloc : value) firstprivate(digits) nowait depend(inout : order)
      value = value * digits[1] + digits[0];
    }
#pragma omp target exit data map(from : value) depend(inout : order)
    assert(value == 2123);
  }
}

static void routines(void) {
  int host = omp_get_initial_device(), in[2] = {1, 2}, out[2], *block = omp_target_alloc(sizeof in, 0), *inner = in;
  assert(host == omp_get_num_devices() && host == 4);
  omp_target_memcpy(block, in, sizeof in, 0, 0, 0, host);
#pragma omp target is_device_ptr(block)
  block[1] = 9;
  assert(omp_target_associate_ptr(in, block, sizeof in, 0, 0) == 0);
#pragma omp target data use_device_ptr(inner)
  omp_target_memcpy(out, inner, sizeof in, 0, 0, host, 0);
  assert(out[1] == 9 && in[1] == 2 && omp_target_disassociate_ptr(in, 0) == 0);
  omp_target_free(block, 0);
#pragma omp target if (0) map(to : in)
  in[0] = omp_is_initial_device() + 4;
  assert(in[0] == 5);
}

int main(void) { separate_memory(), variables(), members(), tasks(), routines(); }
