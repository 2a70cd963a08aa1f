// A client of LLVM's RPC interface whose layout is not known is refused, and never misread.
// env: FERRY_DEVICE=cuda
// exit: 134
// says: "RPC interface" "560 bytes"
char __llvm_rpc_client[560];
#pragma omp declare target(__llvm_rpc_client)

int main(void) {
#pragma omp target
  __llvm_rpc_client[0] = 1;
  return 0;
}
