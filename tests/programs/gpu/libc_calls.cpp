// Kernels print through LLVM's GPU C library what the host's would, from any lanes, and from constructors too.
// clang: 19
// says: "constructed 1" "line of 1" "to stderr 1" "destroyed 1"
#include "libc.h"

enum { COUNT = 150 };

// LLVM 22's server prints the wrong strings for a lane that has some, but fewer than another.
#ifdef FOR_LLVM
#define SECOND "%.2s"
#else
#define SECOND ""
#endif

#pragma omp declare target
// The code of clang 19 skips a lone destructor.
struct Announcer {
  Announcer() { ON_GPU && printf("constructed %d\n", ON_GPU); }
  ~Announcer() { ON_GPU && printf("destroyed %d\n", ON_GPU); }
} first, second;

// Neighbouring lanes differ in their format, and in the number and the length of their strings.
static int print_line(FILE *file, int i, const char *text) {
  if (i % 5 == 4) return 0;
  if (i % 5 == 3) return fputs(text + i, file) < 0 ? -1 : 1;
  static const char *const formats[] = {"%3d %lld %c %.2f\n", "%-4d|%llx|%c|%e|%.*s|" SECOND "\n", "%+d %llu %c %g %.*s and %s"};
  return fprintf(file, formats[i % 5], i, (long long)i << 33, 'a' + i % 26, i / 8.0, 3, text, text + i);
}
#pragma omp end declare target

static int compare(const void *a, const void *b) { return strcmp(*(char **)a, *(char **)b); }

static int sorted_lines(char *text, char **lines) {
  int count = 0;
  for (char *line; count < COUNT && (line = strsep(&text, "\n"));) lines[count++] = line;
  qsort(lines, count, sizeof *lines, compare);
  return count;
}

static void check_many_lanes(int device) {
  char text[COUNT + 2] = {0}, *printed[2], *lines[2][COUNT];
  for (int i = 0; i <= COUNT; i++) text[i] = i < COUNT ? 'A' + i % 26 : '\n';
  size_t len[2];
  FILE *files[] = {open_memstream(printed, len), open_memstream(printed + 1, len + 1)};
  uintptr_t file = (uintptr_t)files[0];
  int results[COUNT];
#pragma omp target teams distribute parallel for device(device) num_teams(2) thread_limit(64) map(from : results)
  for (int i = 0; i < COUNT; i++) results[i] = print_line((FILE *)file, i, text) * ON_GPU;
  for (int i = 0; i < COUNT; i++) CHECK(results[i] == print_line(files[1], i, text));
  fclose(files[0]), fclose(files[1]);
  int count = sorted_lines(printed[0], lines[0]);
  CHECK(len[0] == len[1] && count == COUNT * 4 / 5 + 1 && sorted_lines(printed[1], lines[1]) == count);
  for (int i = 0; i < count; i++) CHECK(strcmp(lines[0][i], lines[1][i]) == 0);
}

int main() {
  print_to_stderr();
  for (int device = 0; device < omp_get_num_devices(); device++) check_many_lanes(device);
  // The server goes to sleep meanwhile.
  usleep(200000);
  int flushed = -1;
#pragma omp target map(from : flushed) nowait
  {
    puts(ON_GPU ? "line of 1" : "line of 0");
    flushed = fflush(stdout);
    fprintf(stderr, "to %s %d\n", "stderr", ON_GPU);
  }
#pragma omp taskwait
  if (flushed != 0) return 1;
}
