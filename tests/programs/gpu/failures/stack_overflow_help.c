// A kernel that overflows its stack is told about the setting that enlarges it.
// exit: 134
// says: "LIBOMPTARGET_STACK_SIZE"
#pragma omp declare target
__attribute__((noinline)) static int climb(int steps) {
  volatile int rungs[40];
  rungs[steps % 40] = steps;
  return steps ? climb(steps - 1) + rungs[steps % 40] : 0;
}
#pragma omp end declare target

int main(int argc, char **argv) {
  int height = 200 * argc;
#pragma omp target map(tofrom : height) // <- here
  height = climb(height);
  return 0;
}
