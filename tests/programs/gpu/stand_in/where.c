// Says which is the best place that a region has run in, and on whose runtime.
#define _GNU_SOURCE
#ifdef LIBC
#include "../libc.h"
#else
#include "../gpu.h"
#endif

int main(int argc, char **argv) {
  int best = 0, place;
  for (int device = 0; device < omp_get_num_devices(); device++) {
    // No kernel touches the host's memory, even if the program requires that it can.
    int *answer = omp_target_alloc(sizeof place, device);
#pragma omp target is_device_ptr(answer) device(device)
    *answer = ON_GPU ? 2 : !omp_is_initial_device();
    omp_target_memcpy(&place, answer, sizeof place, 0, 0, omp_get_initial_device(), device);
    if (place > best) best = place;
  }
  Dl_info runtime;
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "__tgt_target_kernel"), &runtime));
  // Only ferry has this function.
  int is_ferry = dlsym(dlopen(runtime.dli_fname, RTLD_NOW), "__tgt_target_data_begin_mapper_issue") != NULL;
  fprintf(stderr, "%s, %s", (const char *[]){"host", "CPU", "GPU"}[best], is_ferry ? "ferry" : "LLVM");
  for (int i = 0; argc > 1 && i < argc; i++) fprintf(stderr, "%s `%s`", i ? "" : " as", argv[i]);
  fprintf(stderr, "\n");
  return 0;
}
