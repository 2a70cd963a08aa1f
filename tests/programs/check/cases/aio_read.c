// Under the checker, `aio_read` into a mapped buffer succeeds as usual.
// flags: -lrt
// says: "no findings"
#include <aio.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  enum { N = 1 << 16 };
  char *input = calloc(N, 1);
  int error = 0, sum = 0;
#pragma omp target data map(alloc : input[0 : N])
  for (int block = 0; block < 3 && !error; block++) {
    struct aiocb request = {.aio_fildes = open("/dev/zero", O_RDONLY), .aio_buf = input, .aio_nbytes = N};
    aio_read(&request);
    aio_suspend((const struct aiocb *[]){&request}, 1, 0);
    long got = aio_return(&request);
    if ((error = got != N)) printf("block %d: %ld of %d bytes\n", block, got, N);
#pragma omp target update to(input[0 : N])
#pragma omp target map(sum)
    for (int i = 0; i < N; i++) sum += input[i];
  }
  return error || sum;
}
