// How the runtime's costs grow. Each mode prints the cells of one table row.
// Usage: scaling table COUNT    nanoseconds to enter, look up and exit a mapping, and bytes of bookkeeping for each
//        scaling mapper COUNT   nanoseconds for each struct of a deep copy
//        scaling                the peak memory of a program that runs one region
#include "workload.h"

enum { WORDS = 2, STRIDE = 4 };

static long status_bytes(const char *field) {
  char line[256];
  long kib = -1;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status))
    if (!strncmp(line, field, strlen(field))) kib = atol(line + strlen(field));
  fclose(status);
  return kib << 10;
}

static double lap(double *since, long operations) {
  double start = *since;
  *since = omp_get_wtime();
  return (*since - start) * 1e9 / operations;
}

// The order is shuffled, so that a large table misses the caches as it would in a program.
static void table(long count) {
  long *data = malloc(count * STRIDE * sizeof *data), found = 0;
  int *order = shuffled(count);
  // The data's own pages are no bookkeeping, so they are touched first.
  for (long i = 0; i < count; i++) data[STRIDE * i] = i;
  long before = status_bytes("VmRSS:");
  double clock = omp_get_wtime();
  for (long i = 0; i < count; i++) {
    long *p = data + STRIDE * order[i];
#pragma omp target enter data map(to : p[:WORDS])
  }
  double enter = lap(&clock, count);
  for (long i = count; i--;) found += omp_target_is_present(data + STRIDE * order[i] + 1, 0);
  double look_up = lap(&clock, count);
  double bookkeeping = (double)(status_bytes("VmRSS:") - before) / count - WORDS * sizeof *data;
  lap(&clock, count);
  for (long i = 0; i < count; i++) {
    long *p = data + STRIDE * order[i];
#pragma omp target exit data map(from : p[:WORDS])
  }
  printf("| %.0f | %.0f | %.0f | %.0f |\n", enter, look_up, lap(&clock, count), bookkeeping);
  require(found == count && !omp_target_is_present(data, 0), "presence");
}

static void mapper(long count) {
  const long reps = 3000000 / count;
  Row *rows = zero_rows(count);
  double clock = omp_get_wtime();
  for (long r = 0; r < reps; r++) {
#pragma omp target map(tofrom : rows[:count])
    for (long i = 0; i < count; i++) rows[i].data[7]++;
  }
  printf("| %.0f |\n", lap(&clock, reps * count));
  require(rows[count - 1].data[7] == reps, "rows came back");
}

int main(int argc, char **argv) {
  require_device();
  if (argc < 3)
    printf("%.1f MiB\n", status_bytes("VmHWM:") / 1048576.0);
  else if (!strcmp(argv[1], "table"))
    table(atol(argv[2]));
  else
    mapper(atol(argv[2]));
}
