// The checker never writes to a file of the program, even one that got the number of a descriptor closed by
// `closefrom`.
// says: "no findings"
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static char input[1 << 20], after[1 << 20];
static double a[4096];
int main(void) {
  memset(input, 'i', sizeof input);
  FILE *made = fopen("input.dat", "w");
  fwrite(input, 1, sizeof input, made);
  fclose(made);
#pragma omp target map(a) device(0)
  a[0] = 1;
  alarm(5);
  closefrom(3);
  int file = open("input.dat", O_RDONLY);
#pragma omp target map(a) device(1)
  a[1] = 1;
  return read(file, after, sizeof after) != sizeof after || memcmp(input, after, sizeof input);
}
