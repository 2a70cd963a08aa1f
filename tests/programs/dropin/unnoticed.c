// Offloading leaves the signals, the floating-point flags and the low descriptors as the program has them.
#include "../check.h"
#include <fcntl.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void offload(void) {
  int sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum) nowait
  for (int i = 0; i < 100000; i++) sum += !omp_is_initial_device();
#pragma omp taskwait
}

static void signals(void) {
  struct sigaction before[32] = {0}, after[32] = {0};
  sigset_t blocked, now;
  sigemptyset(&blocked), sigaddset(&blocked, SIGUSR2), pthread_sigmask(SIG_SETMASK, &blocked, 0);
  for (int number = 1; number < 32; number++) sigaction(number, 0, &before[number]);
  offload();
  pthread_sigmask(SIG_SETMASK, 0, &now);
  for (int number = 1; number < 32; number++) {
    sigaction(number, 0, &after[number]);
    CHECK(after[number].sa_handler == before[number].sa_handler && sigismember(&now, number) == (number == SIGUSR2));
  }
  // No thread of ferry's takes a signal that the program blocks only now.
  sigaddset(&blocked, SIGUSR1), pthread_sigmask(SIG_SETMASK, &blocked, 0);
  kill(getpid(), SIGUSR1), usleep(20000);
  CHECK(sigwaitinfo(&blocked, 0) == SIGUSR1);
}

// run: signals
RUN(signals) { signals(); }

// run: signals_isolated
// env: FERRY_DEVICE=isolated
RUN(signals_isolated) { signals(); }

// run: flags
RUN(flags) {
  int word = 0;
#pragma omp target map(word)
  word = !omp_is_initial_device();
  CHECK(word && !fetestexcept(FE_ALL_EXCEPT));
}

// run: closed_streams
// measures: descriptors
RUN(closed_streams) {
  close(0);
  int next = dup(2);
  close(next);
  offload();
  CHECK(open("/dev/null", O_RDONLY) == next);
}

static void *offload_later(void *unused) { return usleep(100000), offload(), unused; }

// run: first_use_after_main
RUN(first_use_after_main) {
  pthread_t thread;
  pthread_create(&thread, 0, offload_later, 0);
  pthread_exit(0);
}

RUN_MAIN
