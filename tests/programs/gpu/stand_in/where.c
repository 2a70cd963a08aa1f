// Says which is the best place that a region has run in, and on whose runtime.
#define _GNU_SOURCE
#ifdef LIBC
#include "../libc.h"
#else
#include "../gpu.h"
#endif

int main(void) {
  int best = 0, place;
  for (int device = 0; device < omp_get_num_devices(); device++) {
#pragma omp target map(from : place) device(device)
    place = ON_GPU ? 2 : !omp_is_initial_device();
    if (place > best) best = place;
  }
  Dl_info runtime;
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "__tgt_target_kernel"), &runtime));
  // Only ferry has this function.
  int is_ferry = dlsym(dlopen(runtime.dli_fname, RTLD_NOW), "__tgt_target_data_begin_mapper_issue") != NULL;
  fprintf(stderr, "%s, %s\n", (const char *[]){"host", "CPU", "GPU"}[best], is_ferry ? "ferry" : "LLVM");
}
