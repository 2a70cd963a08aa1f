// A program that a newer compiler has signed is refused before it starts.
// exit: 134
// says: "version 99" "newer ferry" "newer_compiler"
// never-says: "started"
#include <stdio.h>

int main(void) {
  fputs("started\n", stderr);
#pragma omp target
  __asm__(".ident \"clang version 99.1.0\"");
}
