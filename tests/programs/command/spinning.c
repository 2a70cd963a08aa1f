// A kernel that takes a while, and with an argument reads past a block and stops the program.
#include <signal.h>
#include <string.h>

int main(int argc, char **argv) {
#pragma omp target
  {
    volatile char *volatile block = strdup("1234567");
    if (argc > 1) block[0] = block[8], raise(SIGABRT), block[0] = 1;
    for (volatile long turn = 0; turn < 100000000; turn++) {}
  }
}
