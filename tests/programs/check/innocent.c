// Correct programs that come close to a defect, or that do unusual things near watched memory.
#define _GNU_SOURCE
#include "scenario.h"
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static void scribble(double *data, int n) {
#pragma omp target teams distribute parallel for map(to : data[0:n])
  for (int i = 0; i < n; i++) data[i] = i + 0.1;
}

SCENARIO(scratch_is_overwritten) {
  for (int round = 0; round < 3; round++) {
    scribble(data, n);
    memset(data, 0, n * sizeof *data);
    for (int i = 0; i < n; i++) assert(data[i] == 0);
  }
  scribble(data, n);
  kept = data[-1] + data[n];
}

SCENARIO(kernel_overwrites_what_the_host_changed) {
  double sum = 0;
#pragma omp target data map(data[0:n])
  {
    for (int i = 0; i < n; i++) data[i] = 1;
#pragma omp target parallel for num_threads(8)
    for (int i = 0; i < n; i++) data[i] = 0;
#pragma omp target parallel for num_threads(8) reduction(+ : sum)
    for (int i = 0; i < n; i++) sum += data[i];
  }
  assert(sum == 0 && data[n - 1] == 0);
}

SCENARIO(each_side_has_its_own_fields) {
  struct { int device, host; } *pairs = (void *)data;
  int sum = 0;
#pragma omp target data map(to : pairs[0:n])
  for (int round = 0; round < 2; round++) {
    for (int i = 0; i < n; i++) pairs[i].host += i + 1;
#pragma omp target map(sum)
    for (int i = 0; i < n; i++) sum += pairs[i].device;
#pragma omp target
    for (int i = 0; i < n; i++) pairs[i].device += 1;
  }
  assert(sum == n);
}

SCENARIO(padding_and_bit_fields) {
  struct Padded { char tag; unsigned low : 3, flag : 1; double value; } *cells = calloc(2 * n, sizeof *cells);
#pragma omp target map(from : cells[0:2 * n])
  {
    for (int i = 0; i < n; i++) cells[i].tag = 1, cells[i].low = i, cells[i].flag = 1, cells[i].value = i;
    for (int i = 0; i < n; i++) cells[n + i] = cells[n - 1 - i];
  }
  assert(cells[n].value == n - 1);
}

// needs: once
SCENARIO(wide_bit_fields) {
  struct { unsigned long low : 10, high : 40; } cells[20];
#pragma omp target map(from : cells)
  for (int i = 0; i < 20; i++) cells[i].high = i * n;
  assert(cells[1].high == n);
}

// needs: once
SCENARIO(large_padding_and_unions) {
  struct { _Alignas(32) double x; double y, z; } points[2][50];
  struct { int kind; union { char letter; double values[3]; }; } cells[2][50];
#pragma omp target data map(from : points, cells)
  {
#pragma omp target
    for (int i = 0; i < 50; i++) {
      points[0][i].x = points[0][i].y = points[0][i].z = i;
      cells[0][i].kind = cells[0][i].letter = i;
    }
#pragma omp target
    for (int i = 0; i < 50; i++) points[1][i] = points[0][49 - i], cells[1][i] = cells[0][49 - i];
  }
  assert(points[1][0].z == 49 && cells[1][0].letter == 49);
}

// The compiler loads both arms of a choice when it knows that they can be read.
// needs: once
SCENARIO(arm_that_is_not_taken) {
  int total, values[256], picked[256], is_set[256];
  for (int i = 0; i < 256; i++) is_set[i] = i % 3 == 0;
#pragma omp target data map(alloc : values) map(from : total, picked)
  {
#pragma omp target
    for (int i = 0; i < 256; i += 3) values[i] = i;
#pragma omp target
    for (int i = 0; i < 256; i++) picked[i] = is_set[i] ? values[i] : 0;
#pragma omp target map(total)
    total = n ? 5 : total + 1;
  }
  assert(total == 5 && picked[3] == 3);
}

SCENARIO(every_byte_value) {
  unsigned char *bytes = (void *)data;
  long sum = 0;
#pragma omp target map(alloc : bytes[0:8 * n]) map(sum)
  for (int shift = 0; shift < 4; shift++) {
#pragma omp parallel for num_threads(4)
    for (int i = 0; i < 8 * n; i++) bytes[i] = i / 3 + shift;
    for (int i = 0; i < 8 * n; i += 5) sum += bytes[i];
  }
  kept = sum;
}

SCENARIO(strings_beside_stale_data) {
  struct { char name[8]; double values[3]; char other[8]; } *record = calloc(1, sizeof *record);
  strcpy(record->name, "flux");
  strcpy(record->other, "flux");
  scribble(record->values, 3);
  assert(strlen(record->name) == 4 && !strcmp(record->name, record->other) && !memcmp(record->name, record->other, n % 5));
#pragma omp target map(to : record->name)
  printf("%s\n", record->name);
}

__attribute__((noinline)) static void scribble_locally(void) {
  double local[2000] = {0};
  scribble(local, 2000);
}

__attribute__((noinline)) static void copy_unwritten_stack(double *to) {
  struct { char bytes[4000]; } local[3];
  __asm__("" : : "r"(local) : "memory");
  memcpy(to, &local[1], 8);
}

SCENARIO(dead_frames_are_forgotten) {
  scribble_locally();
  copy_unwritten_stack(data);
}

__attribute__((noinline)) static void scribble_locally_in_task(void) {
  double local[2000] = {0};
#pragma omp target nowait map(to : local)
  for (int i = 0; i < 2000; i++) local[i] = i + 0.1;
#pragma omp taskwait
}

SCENARIO(dead_frames_of_other_threads_are_forgotten) {
  scribble_locally_in_task();
  copy_unwritten_stack(data);
}

__attribute__((noinline)) static void copy_bytes(double *to, const char *from) { memcpy(to, from, 16); }

// The two arrays share their place on the stack.
// needs: once
SCENARIO(dead_blocks_are_forgotten) {
  {
    double scratch[200];
#pragma omp target map(alloc : scratch)
    for (int i = 0; i < 200; i++) scratch[i] = i + 0.1;
  }
  {
    char name[100];
    name[0] = 0;
    copy_bytes(data, name);
    kept = 0;
  }
}

// The device's copy of the struct gets a device pointer by hand.
// needs: once
SCENARIO(pointer_swapped_for_the_copy) {
  struct { double *values; } mesh;
#pragma omp target data map(data[0:n])
  {
    mesh.values = omp_get_mapped_ptr(data, omp_get_default_device());
#pragma omp target enter data map(to : mesh)
    mesh.values = data;
#pragma omp target
    mesh.values[0] = 1;
#pragma omp target exit data map(delete : mesh)
  }
  assert(mesh.values[0] == 1);
}

// A kernel may attach a pointer itself, and the host goes on using its own.
SCENARIO(pointer_set_by_kernel) {
  struct { double *values; } mesh = {data};
#pragma omp target data map(to : mesh) map(data[0:n])
  {
#pragma omp target
    mesh.values = data;
    assert(mesh.values == data);
  }
  kept = mesh.values[0];
}

SCENARIO(system_calls) {
  size_t len = n * sizeof *data;
  int file = fileno(tmpfile());
#pragma omp target data map(to : data[0:n])
  {
    assert(write(file, data, len) == len);
    scribble(data, n);
    struct iovec halves[] = {{data, 8}, {data + 1, len - 8}};
    assert(preadv(file, halves, 2, 0) == len && data[n - 1] == 0);
    scribble(data, n);
  }
  struct stat status;
  assert(!fstat(file, &status) && status.st_size == len && pread(file, data, len, 0) == len && data[n / 2] == 0);
  scribble(data, n);
  assert(!pipe((int *)data) && write(((int *)data)[1], "", 1) == 1);
}

// Linux writes the zero that the host had there before.
// needs: once
SCENARIO(structure_filled_by_system_call) {
  static struct rusage usage;
  scribble((double *)&usage, sizeof usage / sizeof(double));
  assert(!getrusage(RUSAGE_SELF, &usage) && usage.ru_nswap == 0);
}

SCENARIO(processes) {
  scribble(data, n);
  assert(WEXITSTATUS(system("exit 3")) == 3);
  pid_t child = fork();
  if (child == 0) exit(data[0] = 4);
  int status;
  assert(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 4);
}

static sigjmp_buf recovery;
static double *volatile handled;

static void handle(int signal) {
  handled[-1] = signal;
  if (signal == SIGSEGV) siglongjmp(recovery, 1);
}

SCENARIO(signals) {
  struct sigaction action = {.sa_handler = handle}, old;
  sigfillset(&action.sa_mask);
  assert(!sigaction(SIGSEGV, &action, &old) && old.sa_handler == SIG_DFL && !sigaction(SIGUSR1, &action, NULL));
  scribble(handled = data, n);
  if (!sigsetjmp(recovery, 1)) *(volatile char *)"constant" = 0;
  assert(data[-1] == SIGSEGV);
  stack_t own = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, told;
  assert(!sigaltstack(&own, NULL) && !sigaltstack(NULL, &told) && told.ss_sp == own.ss_sp);
  sigset_t all;
  sigfillset(&all);
  assert(!sigprocmask(SIG_BLOCK, &all, NULL) && !raise(SIGUSR1) && data[-1] == SIGSEGV);
  sigdelset(&all, SIGUSR1);
  assert(ppoll(NULL, 0, NULL, &all) == -1 && data[-1] == SIGUSR1);
}

static void *wait_for_bytes(void *words) {
  int *ends = words;
  assert(read(ends[0], ends + 2, 4) == 4);
  pthread_exit(NULL);
}

// The call is already waiting when its page comes to be guarded.
SCENARIO(blocked_reader) {
  struct { int ends[3]; double scratch[3]; } *shared = calloc(1, sizeof *shared);
  pthread_t reader;
  assert(!pipe(shared->ends) && !pthread_create(&reader, NULL, wait_for_bytes, shared->ends));
  scribble(data, n);
  scribble(shared->scratch, 3);
  assert(write(shared->ends[1], &n, 4) == 4 && !pthread_join(reader, NULL) && shared->ends[2] == n);
}

SCENARIO(threads_share_pages) {
  int part = n / 3;
#pragma omp parallel for num_threads(3)
  for (int thread = 0; thread < 3; thread++) {
    double *mine = data + thread * part, local[5] = {0};
#pragma omp target data map(to : mine[0:part]) map(local)
    for (int round = 1; round <= 10; round++) {
      mine[0] = round;
#pragma omp target update to(mine[0:1])
#pragma omp target
      mine[part - 1] = local[4] = mine[0] + 1;
#pragma omp target update from(mine[part - 1:1], local)
      assert(mine[part - 1] == round + 1 && local[4] == round + 1);
    }
  }
}

SCENARIO(deferred_regions) {
  for (int round = 0; round < 4; round++) {
#pragma omp target nowait map(data[0:n]) depend(inout : data[0])
    for (int i = 0; i < n; i++) data[i] += 1;
#pragma omp task depend(inout : data[0])
    data[n - 1] *= 2;
  }
#pragma omp taskwait
  assert(data[n - 1] == 30);
}

// needs: once
SCENARIO(more_mappings_than_are_fenced) {
  enum { ROWS = 13000 };
  static int rows[ROWS][2];
  for (int i = 0; i < ROWS; i++) {
#pragma omp target enter data map(to : rows[i][0:1])
  }
  int *last = rows[ROWS - 1];
#pragma omp target
  last[0] = 5;
  for (int i = 0; i < ROWS; i++) {
#pragma omp target exit data map(from : rows[i][0:1])
  }
  assert(last[0] == 5);
}
