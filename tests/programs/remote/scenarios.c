// What tests/suites/remote.rs runs on isolated devices and on MPI ranks. The argument names the scenario.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <omp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#pragma omp begin declare target
int helper_twice(int);

static int descend(volatile char *above) {
  volatile char frame[512] = {*above};
  return descend(frame) + frame[1];
}

static void end_slowly(int status, void *unused) {
  usleep(200000);
  puts("the device has ended");
}
#pragma omp end declare target

// ferry's sends are counted through MPI's profiling interface.
static atomic_long messages_sent, bytes_sent;

int MPI_Isend(const void *data, int count, void *type, int rank, int tag, void *world, void *request) {
  messages_sent++, bytes_sent += count;
  return ((typeof(&MPI_Isend))dlsym(RTLD_DEFAULT, "PMPI_Isend"))(data, count, type, rank, tag, world, request);
}

static int process_of(int device) {
  int process = 0;
#pragma omp target device(device) map(from : process)
  process = getpid();
  assert(process && process != getpid());
  return process;
}

static void output(void) {
  for (int i = 0; i < 3; i++) {
    printf("host %d, ", i);
#pragma omp target device(i % 2)
    printf("device %d of %d\n", omp_get_device_num(), omp_get_num_devices());
  }
  puts("end");
}

static void libraries(void) {
  double x = getpid() ? 0.25 : 0;
  int threads = 0;
#pragma omp target parallel num_threads(3) map(x) reduction(+ : threads)
  {
    threads++;
#pragma omp single
    x = helper_twice(lround(100 * tan(atan(x))));
  }
  assert(process_of(0) && x == 50 && threads == 3);
}

static void touch(volatile int *pointer) {
  printf("before, ");
#pragma omp target
  {
    printf("inside");
    *pointer = 1;
  }
}

static void fault_heap(void) { touch(malloc(4)); }

static void fault_stack(void) { touch(&(int){0}); }

static void fault_in_team(void) {
  volatile int *pointer = malloc(4);
#pragma omp target parallel num_threads(2)
  if (omp_get_thread_num() == 1) *pointer = 1;
}

static void fault_overflow(void) {
#pragma omp target
  descend(&(char){0});
}

static void fault_exit(void) {
#pragma omp target
  exit(0);
}

static void fault_copy(void) {
  int host = 0;
  if (omp_target_memcpy(malloc(4), &host, 4, 0, 0, 0, omp_get_initial_device())) pause();
}

static int read_ranges(int process, uintptr_t ranges[][2]) {
  char line[8192];
  int count = 0;
  sprintf(line, "/proc/%d/maps", process);
  FILE *maps = fopen(line, "r");
  while (fgets(line, sizeof line, maps))
    if (!strstr(line, "[v") && !strstr(line, " ---p")) count += sscanf(line, "%lx-%lx", ranges[count], ranges[count] + 1) / 2;
  return count;
}

static void apart(void) {
  static uintptr_t own[4096][2], other[4096][2];
  libraries();
  assert(omp_target_alloc(1 << 28, 0) && malloc(1 << 28));
  int others = read_ranges(process_of(0), other), owns = read_ranges(getpid(), own);
  assert(owns > 10 && others > 10);
  // Chance alone would keep mappings apart, so all but the stacks must be far from each other.
  for (int i = 0; i < owns; i++)
    for (int j = 0; j < others; j++) {
      uintptr_t margin = other[j][0] >> 36 == 0x7ff ? 0 : 1ul << 40;
      assert(own[i][1] + margin <= other[j][0] || other[j][1] + margin <= own[i][0]);
    }
}

// These two tell the test which processes there are, and wait to be killed.
static void stay_in_kernel(void) {
  int program = getpid(), other = process_of(1);
#pragma omp target
  {
    dprintf(1, "%d %d %d\n", program, getpid(), other);
    for (;;) pause();
  }
}

static void stay_on_host(void) {
  dprintf(1, "%d %d %d\n", getpid(), process_of(0), process_of(1));
  for (;;) pause();
}

static double device_seconds(int device) {
  double seconds = 0;
#pragma omp target device(device) map(from : seconds)
  seconds = (double)clock() / CLOCKS_PER_SEC;
  return seconds;
}

// These are bounds on processor time, which a busy machine only lowers.
static void waiting_sleeps(void) {
  double idle = device_seconds(1);
  device_seconds(0);
  clock_t waiting = clock();
#pragma omp target device(0)
  usleep(600000);
  assert(clock() - waiting < 0.2 * CLOCKS_PER_SEC && device_seconds(1) - idle < 0.2);
}

// Opening a FIFO waits for its other end.
static void side_by_side(void) {
  int met[2] = {0};
  char path[32];
  sprintf(path, "fifo-%d", getpid());
  assert(!mkfifo(path, 0600));
  for (int device = 0; device < 2; device++) {
#pragma omp target nowait device(device) map(to : path) map(from : met[device : 1])
    met[device] = open(path, device ? O_RDONLY : O_WRONLY) >= 0;
  }
#pragma omp taskwait
  assert(met[0] && met[1] && process_of(0) != process_of(1));
}

static void *count_up(void *result) {
  long count = 0;
  for (int i = 0; i < 5; i++) {
#pragma omp target map(count)
    usleep(20000), count++;
  }
  return *(long *)result = count, NULL;
}

// More threads than a device has channels.
static void crowd(void) {
  enum { THREADS = 140 };
  pthread_t threads[THREADS];
  long counts[THREADS];
  for (int i = 0; i < THREADS; i++) assert(!pthread_create(&threads[i], NULL, count_up, &counts[i]));
  for (int i = 0; i < THREADS; i++) assert(!pthread_join(threads[i], NULL) && counts[i] == 5);
}

static void *launch_for_ever(void *unused) {
  for (;;) process_of(0);
}

static void exit_while_busy(void) {
  process_of(0);
  pthread_create(&(pthread_t){0}, NULL, launch_for_ever, NULL);
  usleep(20000);
  exit(7);
}

static void slow_end(void) {
#pragma omp target
  on_exit(end_slowly, NULL);
}

static void forked(void) {
  int before = process_of(0), status;
  if (!fork()) exit(0);
  assert(wait(&status) > 0 && status == 0);
  if (!fork()) _exit(!process_of(0));
  assert(wait(&status) > 0 && WTERMSIG(status) == SIGABRT && process_of(0) == before);
}

static void pipe_closed(void) {
  int ends[2];
  assert(!pipe2(ends, O_NONBLOCK) && process_of(0) && !close(ends[1]) && read(ends[0], &(char){0}, 1) == 0);
}

static void carry_on(int signal) {}

static void interrupted(void) {
  assert(!setpgid(0, 0));
  signal(SIGINT, carry_on);
  int before = process_of(0);
  kill(0, SIGINT);
  assert(process_of(0) == before);
}

static void between_devices(void) {
  enum { LEN = 9 << 20 };
  char *data = malloc(LEN), *back = calloc(LEN, 1), *first = omp_target_alloc(LEN, 0), *second = omp_target_alloc(LEN, 1);
  for (int i = 0; i < LEN; i++) data[i] = i % 251;
  assert(!omp_target_memcpy(first, data, LEN, 0, 0, 0, omp_get_initial_device()));
  long before = bytes_sent;
  assert(!omp_target_memcpy(second, first, LEN - 8, 8, 0, 1, 0) && !omp_target_memcpy(second, first, 8, 0, 8, 1, 0));
  assert(bytes_sent - before < 1000);
  assert(!omp_target_memcpy(back, second, LEN, 0, 0, omp_get_initial_device(), 1));
  assert(!memcmp(back + 8, data, LEN - 8) && !memcmp(back, data + 8, 8));
}

static void one_request(void) {
  int a[100] = {1}, b[200] = {2}, c[300] = {3}, sum = 0;
  for (int round = 0; round < 2; round++) {
    long before = messages_sent;
#pragma omp target map(to : a, b) map(tofrom : c) map(from : sum)
    sum = a[0] + b[0] + c[0]++;
    assert(sum == 6 + round && (round == 0 || messages_sent - before == 1));
  }
}

static void huge(void) {
  size_t len = (2ul << 30) + 4099, step = 1 << 28, right = 0;
  char *data = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(data, len, MADV_HUGEPAGE);
  for (size_t at = 4098; at < len; at += step) data[at] = 1 + at / step;
#pragma omp target map(data[ : len], right)
  for (size_t at = 4098; at < len; at += step) right += data[at] == 1 + at / step, data[at] = -data[at];
  for (size_t at = 4098; at < len; at += step) right += -data[at] == 1 + at / step;
  assert(process_of(0) && right == 18);
}

static void thread_level(void) {
  int level = -1, (*query)(int *) = dlsym(RTLD_DEFAULT, "MPI_Query_thread");
  assert(process_of(0) && query && !query(&level));
  printf("%d\n", level);
}

static void default_device(void) {
  int device = -1;
#pragma omp target map(from : device)
  device = omp_is_initial_device() ? -1 : omp_get_device_num();
  printf("%d\n", device);
}

int main(int argc, char **argv) {
#define SCENARIO(name) \
  if (!strcmp(argv[1], #name)) return name(), 0;
  SCENARIO(output) SCENARIO(libraries) SCENARIO(apart) SCENARIO(stay_in_kernel) SCENARIO(stay_on_host)
  SCENARIO(fault_heap) SCENARIO(fault_stack) SCENARIO(fault_in_team) SCENARIO(fault_overflow) SCENARIO(fault_exit)
  SCENARIO(fault_copy) SCENARIO(waiting_sleeps) SCENARIO(side_by_side) SCENARIO(crowd) SCENARIO(exit_while_busy)
  SCENARIO(forked) SCENARIO(interrupted) SCENARIO(between_devices) SCENARIO(one_request) SCENARIO(huge)
  SCENARIO(default_device) SCENARIO(pipe_closed) SCENARIO(thread_level) SCENARIO(slow_end)
  return 99;
}
