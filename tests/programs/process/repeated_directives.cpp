// A directive that has repeated often enough to get a cached plan still follows every change around it.
// plugin: yes
// env: FERRY_CPU_DEVICES=2
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "../check.h"

constexpr int TIMES = 6, N = 8;
#define REPEAT for (int time = 0; time < TIMES; time++)

#ifdef PLUGIN
int counter = 100;
#pragma omp declare target(counter)

extern "C" int count() {
  int seen = 0;
#pragma omp target map(from : seen)
  seen = ++counter;
  return counter == 100 ? seen : 0;
}
#else
static void add(int *data, int len, int amount, int device = 0) {
#pragma omp target map(tofrom : data[0 : len]) device(device)
  for (int i = 0; i < len; i++) data[i] += amount * !omp_is_initial_device();
}

static void fetch(int *data, int device = 0) {
#pragma omp target update from(data[0 : N]) device(device)
}

static void data_comes_and_goes() {
  int data[N] = {}, filler[N];
  for (int round = 0; round < 3; round++) {
    data[0] = 0;
    REPEAT add(data, N, time);
    CHECK(data[0] == 15);
    // The filler takes the device memory that the data had in the round before.
#pragma omp target data map(alloc : filler) if (round % 2)
#pragma omp target data map(to : data)
    REPEAT {
      add(data, N, 1);
      CHECK(data[0] == 15 + time);
      fetch(data);
      CHECK(data[0] == 16 + time);
    }
    data[0] = -1;
    REPEAT fetch(data);
    CHECK(data[0] == -1 && !PRESENT(data));
  }
}

static void sizes_and_devices_change() {
  int data[N] = {};
  for (int len : {2, N, 0, 4}) REPEAT add(data, len, 1);
  CHECK(data[1] == 3 * TIMES && data[2] == 2 * TIMES && data[4] == TIMES);
#pragma omp target data map(to : data) device(1)
  {
    REPEAT add(data, N, 1, 0), add(data, N, 10, 1);
    CHECK(data[4] == 2 * TIMES);
    fetch(data, 1);
    CHECK(data[4] == 11 * TIMES);
  }
}

static void pointers_change() {
  int first[N] = {}, second[N] = {}, *plain = first, *other = second;
  struct {
    int step, *data;
  } holder{10, first};
  for (int round = 0; round < 4; round++) {
#pragma omp target data map(tofrom : first, second)
    for (int half = 0; half < 2; half++, std::swap(plain, other)) REPEAT {
#pragma omp target
        plain[0] += 1 + half;
      }
    holder.data = round ? second : first;
#pragma omp target data map(to : holder) map(tofrom : holder.data[0 : N]) if (round % 2)
    REPEAT {
#pragma omp target map(to : holder) map(tofrom : holder.data[0 : N])
      holder.data[1] += holder.step;
    }
  }
  CHECK(first[0] == 4 * TIMES && second[0] == 8 * TIMES && first[1] == 10 * TIMES && second[1] == 30 * TIMES);
}

static void private_values_change() {
  int table[N] = {}, resident[N] = {}, sum = 0;
#pragma omp target data map(to : resident)
  for (int time = 0; time < 2 * TIMES; time++) {
    table[3] = resident[0] = time;
    auto term = [time, &resident] { return 100 * time + 10 * resident[0]; };
#pragma omp target firstprivate(table, term) map(always, to : resident) map(from : sum)
    sum = term() + table[3]++;
    CHECK(sum == 111 * time && table[3] == time);
  }
}

int linked[N];
#pragma omp declare target link(linked)

static void linked_storage_changes() {
  for (int round = 0; round < 4; round++) {
#pragma omp target data map(tofrom : linked) if (round % 2)
    REPEAT {
#pragma omp target map(tofrom : linked)
      linked[1] += !omp_is_initial_device();
    }
    CHECK(linked[1] == (round + 1) * TIMES);
  }
}

static void associations_change() {
  int data[N] = {}, host = omp_get_initial_device(), both[2 * N] = {};
  void *block = omp_target_alloc(sizeof both, 0);
  CHECK(!omp_target_memcpy(block, both, sizeof both, 0, 0, 0, host));
  for (int half = 0; half < 2; half++) {
    CHECK(!omp_target_associate_ptr(data, block, sizeof data, half * sizeof data, 0));
    REPEAT add(data, N, half + 1);
    CHECK(!omp_target_disassociate_ptr(data, 0));
  }
  CHECK(!omp_target_memcpy(both, block, sizeof both, 0, 0, host, 0));
  CHECK(both[0] == TIMES && both[N] == 2 * TIMES && data[0] == 0);
  omp_target_free(block, 0);
}

static void libraries_change(const char *path) {
  for (int round = 0; round < 3; round++) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    REPEAT CHECK(((int (*)())dlsym(library, "count"))() == 101 + time);
    dlclose(library);
  }
}

// By then the thread reads the table without a fence of its own.
static void process_changes() {
  enum { LAUNCHES = 5000 };
  int data[N] = {}, status = 1;
#pragma omp target enter data map(to : data)
  for (int i = 0; i < LAUNCHES; i++) add(data, N, 1);
  pid_t child = fork();
  for (int i = 0; i < LAUNCHES; i++) add(data, N, child ? 1 : 2);
#pragma omp target exit data map(from : data)
  CHECK(data[0] == (child ? 2 : 3) * LAUNCHES);
  if (!child) _exit(0);
  CHECK(wait(&status) == child && status == 0);
}

// Whoever is last copies back: under the table's lock if the array is small, and outside it if not.
static void threads_share(int len) {
  enum { THREADS = 3, LAUNCHES = 1000 };
  static int data[20000];
  memset(data, 0, sizeof data);
  std::thread threads[THREADS];
  for (int number = 0; number < THREADS; number++)
    threads[number] = std::thread([=] {
      for (int i = 0; i < LAUNCHES; i++) {
#pragma omp target map(tofrom : data[0 : len])
        data[number] += !omp_is_initial_device();
      }
    });
  for (auto &thread : threads) thread.join();
  for (int number = 0; number < THREADS; number++) CHECK(data[number] == LAUNCHES);
  CHECK(!PRESENT(data));
}

int main(int, char **argv) {
  data_comes_and_goes();
  sizes_and_devices_change();
  pointers_change();
  private_values_change();
  linked_storage_changes();
  associations_change();
  libraries_change(argv[1]);
  process_changes();
  for (int len : {4, 20000}) threads_share(len);
  return 0;
}
#endif
