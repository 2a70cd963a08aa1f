// Work of known size on several threads, and then the ending that argv[1] names.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <omp.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

namespace mesh {
template <class T> struct Grid {
  static void relax(T *cells, int n) {
#pragma omp target map(tofrom : cells[0:n])
    cells[0] += 1;
  }
};
} // namespace mesh

static void idle(long launches) {
  for (long i = 0; i < launches; i++) {
#pragma omp target
    {}
  }
}
static long peak_kib() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}
static void hostile(int *data);
static void recurse(volatile char *outer) {
  volatile char frame[1000];
  frame[0] = *outer;
  recurse(frame);
  *outer = frame[0];
}

int main(int, char **argv) {
  static double field[3][1 << 14];
  static int data[1000];
  auto is = [&](const char *ending) { return !strcmp(argv[1], ending); };
  alarm(120);
  // libomp's own threads would outlive `pthread_exit`.
#pragma omp parallel for num_threads(3) if (!is("pthread_exit"))
  for (int part = 0; part < 3; part++)
    for (int step = 0; step < 5; step++) mesh::Grid<double>::relax(field[part], 1 << 14);
#pragma omp target data device(1) map(to : field)
  hostile(data);
  if (chdir("/")) return 1;

  if (is("abort")) abort();
  if (is("heap")) {
    // The C library aborts with its heap locked.
    void *volatile block = malloc(5000), *volatile fence = malloc(5000);
    free(block), free(block), free(fence);
  }
  if (is("error")) {
#pragma omp target update to(present : data[0:4])
  }
  if (is("crash")) {
    volatile int *nowhere = nullptr;
#pragma omp target is_device_ptr(nowhere)
    *nowhere = 1;
  }
  if (is("overflow")) {
    rlimit stack = {8 << 20, 8 << 20};
    setrlimit(RLIMIT_STACK, &stack), recurse(argv[0]);
  }
  if (is("trap")) raise(SIGTRAP);
  if (is("wait")) {
    puts("waiting"), fflush(stdout);
    for (;;) idle(1000);
  }
  if (is("handled")) signal(SIGINT, [](int) { exit(7); }), raise(SIGINT);
  if (is("pthread_exit")) pthread_exit(nullptr);
  if (is("fork")) {
    for (int launches : {0, 2}) {
      if (fork() == 0) idle(launches), exit(0);
      wait(nullptr);
    }
  }
  if (is("long")) {
    idle(atol(argv[2]) / 4);
    long before = peak_kib();
    idle(atol(argv[2]) / 4 * 3);
    printf("%ld\n", peak_kib() - before);
  }
  return 0;
}

static void hostile(int *data) {
#line 7 "<img src=x onerror=alert(1)>\"&amp\033[2J.cpp"
#pragma omp target device(1) map(to : data[0:sizeof("<b>") << 6])
  {}
}
