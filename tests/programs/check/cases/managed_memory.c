// Correct: memory from the shared and host allocators needs no mapping, so ferry check must run the program and report
// nothing.
// never-says: "error"
// says: "no findings"
#include <omp.h>
#include <stdlib.h>

int main(void) {
  long *cells = omp_alloc(8 * sizeof *cells, llvm_omp_target_shared_mem_alloc);
#pragma omp target is_device_ptr(cells)
  for (int i = 0; i < 8; i++) cells[i] = i;
  int wrong = cells[7] != 7;
  omp_free(cells, llvm_omp_target_shared_mem_alloc);
  return wrong;
}
