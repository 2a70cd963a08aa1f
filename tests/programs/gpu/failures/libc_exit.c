// A kernel's exit ends the process with its status, and what was printed before is not lost.
// exit: 43
// says: "last words"
// never-says: "went on"
#include "../libc.h"

int main(void) {
  print_to_stderr();
#pragma omp target
  {
    puts("last words");
    exit(42 + ON_GPU);
  }
  fputs("went on\n", stderr);
}
