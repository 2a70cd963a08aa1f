// OMP_AVAILABLE_DEVICES and OMP_DEFAULT_DEVICE take traits, and libomp has no complaint about them.
// clang: 22
// never-says: "warning"
#include "../check.h"

// run: reordered
// env: "OMP_AVAILABLE_DEVICES=3, kind(cpu)[1:2]" OMP_DEFAULT_DEVICE=uid(CPU-2)
RUN(reordered) {
  int device = -1;
#pragma omp target map(device)
  device = omp_get_device_num();
  CHECK(omp_get_num_devices() == 3 && !strcmp(omp_get_uid_from_device(0), "CPU-3"));
  CHECK(device == 2 && omp_get_default_device() == 2 && !strcmp(getenv("OMP_DEFAULT_DEVICE"), "uid(CPU-2)"));
}

// run: none
// env: OMP_AVAILABLE_DEVICES=kind(gpu)
// exit: 134
// says: "OMP_AVAILABLE_DEVICES picks no device"
RUN(none) {
#pragma omp target
  puts("not reached");
}

// run: invalid
// env: OMP_DEFAULT_DEVICE=invalid
// exit: 134
RUN(invalid) {
#pragma omp target
  puts("not reached");
}

RUN_MAIN
