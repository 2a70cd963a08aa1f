// A kernel's assert prints its claim and aborts, and what was printed before is not lost.
// exit: 134
// says: "Assertion failed: count == 2" "on the host" "on the GPU" "`abort`"
// never-says: "went on"
#include "../libc.h"

int main(int count, char **argv) {
  print_to_stderr();
  printf("on the host\n");
#pragma omp target
  {
    printf("on the %s\n", ON_GPU ? "GPU" : "CPU");
    assert(count == 2);
  }
  fputs("went on\n", stderr);
}
