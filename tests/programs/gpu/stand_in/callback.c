// Offers to serve kernels' calls to the host, as Flang's runtime does since LLVM 23.
#include "../libc.h"

__attribute__((weak)) void __tgt_register_rpc_callback(unsigned (*)(void *, unsigned));

static unsigned decline(void *port, unsigned lanes) {
  enum { UNHANDLED_OPCODE = 0x1001 };
  fprintf(stderr, "the callback has %u lanes\n", lanes);
  return UNHANDLED_OPCODE;
}

int main(void) {
  if (__tgt_register_rpc_callback) __tgt_register_rpc_callback(decline);
  int on_gpu = 0;
#pragma omp target map(from : on_gpu)
  {
    on_gpu = ON_GPU;
#ifndef SILENT
    fprintf(stderr, "printed %d\n", ON_GPU);
#endif
  }
  CHECK(on_gpu);
}
