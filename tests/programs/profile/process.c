// What a program may do with its own signals and descriptors. argv[1] picks one.
#include <assert.h>
#include <fcntl.h>
#include <omp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void (*earlier)(int);
static volatile sig_atomic_t checkpoints;

static void checkpoint(int number) {
  checkpoints++;
  if (earlier != SIG_DFL && earlier != SIG_IGN) earlier(number);
}

static void clean_up_and_die(int number) {
  if (earlier != SIG_DFL) return earlier(number);
  signal(number, SIG_DFL);
  raise(number);
}

static void quit(int number) { _exit(9); }

int main(int argc, char **argv) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  assert(!on_host);

  if (!strcmp(argv[1], "chain")) {
    earlier = signal(SIGUSR1, checkpoint);
    raise(SIGUSR1);
    assert(checkpoints == 1);
  }
  if (!strcmp(argv[1], "look")) {
    struct sigaction action;
    sigset_t blocked;
    assert(!sigaction(SIGTERM, NULL, &action) && action.sa_handler == SIG_DFL && !sigaction(SIGTERM, &action, NULL));
    assert(!sigprocmask(SIG_BLOCK, NULL, &blocked) && !sigismember(&blocked, SIGTERM));
    raise(SIGTERM);
  }
  if (!strcmp(argv[1], "raise_again")) earlier = signal(SIGTERM, clean_up_and_die), raise(SIGTERM);
  if (!strcmp(argv[1], "quit")) signal(SIGTERM, quit), raise(SIGTERM);
  if (!strcmp(argv[1], "sigwait")) {
    sigset_t set;
    int number;
    sigemptyset(&set), sigaddset(&set, SIGTERM), sigprocmask(SIG_BLOCK, &set, NULL);
    kill(getpid(), SIGTERM);
    assert(!sigwait(&set, &number));
  }
  if (!strcmp(argv[1], "descriptors")) {
    for (int descriptor = 2; descriptor < 100; descriptor++) close(descriptor);
    if (open("data", O_WRONLY | O_CREAT, 0666) != 2 || write(2, "results", 7) != 7) return 1;
    for (double end = omp_get_wtime() + 1.2; omp_get_wtime() < end;)
      if (dup(0) != 3 || close(3)) return 2;
  }
}
