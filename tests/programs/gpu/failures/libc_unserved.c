// A call that only a callback of the program's could serve is named, and the kernel does not wait for ever.
// exit: 134
// says: "outside the C library" "(RPC opcode 0x63000063)"
#include "../libc.h"

int main(void) {
#pragma omp target
  ask_for_the_unknown();
}
