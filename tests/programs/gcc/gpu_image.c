// A program that registers GPU code is told that it runs on a CPU device.
// flags: -fopenmp
// builds: pie
// says: "cannot run GCC's GPU code"
void GOMP_offload_register_ver(unsigned, const void *, int, const void *);

int main(void) {
  GOMP_offload_register_ver(0x10001, (void *[4]){0}, 5, "");
  int value = 0;
#pragma omp target map(to : value)
  value = 1;
  return value;
}
