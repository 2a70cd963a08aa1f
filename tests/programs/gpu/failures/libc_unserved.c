// A call that ferry does not serve is named, and the kernel does not wait for ever.
// exit: 134
// says: "`fopen` (RPC opcode 0x63000008)"
#include "../libc.h"

int main(void) {
#pragma omp target
  fopen("absent", "r");
}
