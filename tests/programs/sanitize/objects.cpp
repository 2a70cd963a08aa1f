// C++ objects, on the host and in a device image.
// sanitize: thread
#include "runs.h"
#include <thread>
#include <vector>

struct Table {
  int entries[8];
  Table() {
    for (int i = 0; i < 8; i++) entries[i] = i;
  }
};
#pragma omp declare target
Table table;
#pragma omp end declare target

struct Solver {
  std::vector<double> field = std::vector<double>(1000, 1.0);
  void smooth() {
    double *cells = field.data();
#pragma omp target teams distribute parallel for map(cells[0 : 1000])
    for (int i = 1; i < 1000; i++) cells[i] += cells[i - 1];
  }
};

// run: in_place
// exit: 66
// finds: "`cells`" "objects.cpp:22"
static void in_place() { Solver().smooth(); }

struct Tally {
  volatile double total = 0, weights[4] = {};
  void add() {
#pragma omp target parallel for
    for (int i = 0; i < 1000; i++) total = total + weights[i % 4];
  }
};

// run: member
// exit: 66
// finds: "40 bytes mapped"
// never-says: "...`" "...)"
static void member() { Tally().add(); }

// run: constructed_by_another_thread
// only: clang
// never-says: "Sanitizer:"
static void constructed_by_another_thread() {
  auto read = [] {
    int entry = 0;
#pragma omp target map(from : entry) device(1)
    entry = table.entries[5];
    CHECK(entry == 5);
  };
  std::thread one(read), other(read);
  one.join();
  other.join();
}

RUNS(RUN(in_place), RUN(member), RUN(constructed_by_another_thread))
