// A program of scenarios, of which $SCENARIO picks one. `finds:` marks each line that must get findings, with their
// variable, kinds and a part of the advice. No other line may get any.
#include <assert.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

enum { N = 8192, STEPS = 6, BYTES = N * sizeof(int) };
static int sum, table[N], host;

#define SCENARIO(name)                                                                                                 \
  static void name(int *a, int *b);                                                                                    \
  __attribute__((constructor)) static void offer_##name(void) {                                                        \
    if (!strcmp(getenv("SCENARIO"), #name)) scenario = name;                                                           \
  }                                                                                                                    \
  static void name(int *a, int *b)
#define EACH_STEP for (int step = 0; step < STEPS; step++)
static void (*scenario)(int *, int *);

int main(void) {
  int *a = malloc(BYTES), *b = malloc(BYTES);
  host = omp_get_initial_device();
  for (int i = 0; i < N; i++) a[i] = i, b[i] = 2 * i;
  scenario(a, b);
  return 0;
}
