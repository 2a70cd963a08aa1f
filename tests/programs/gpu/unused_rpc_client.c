// The device runtimes after LLVM 19 may leave their RPC client in an image that never uses it. Such an image runs.
// clang: 19
#include "gpu.h"

char __llvm_rpc_client[552];
#pragma omp declare target(__llvm_rpc_client)

int main(void) {
  int ran = 0;
#pragma omp target map(from : ran)
  ran = ON_GPU;
  CHECK(ran);
  return 0;
}
