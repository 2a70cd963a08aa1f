// References, `this`, lambdas and an object with a vtable. Constructors run once.
// flags: -fopenmp
// builds: pie
#include <cassert>
#include <cstdlib>
#include <vector>

struct Once {
  Once() { assert(!getenv("CONSTRUCTED")), setenv("CONSTRUCTED", "yes", 1); }
} once;

struct Shape {
  virtual int sides() { return 4; }
};

struct Row {
  int *data, n;
  void scale(const int &factor) {
#pragma omp target teams distribute parallel for map(data[0 : n])
    for (int i = 0; i < n; i++) data[i] *= factor;
  }
};

int main() {
  std::vector<int> values(10, 1);
  int *data = values.data();
#pragma omp target data map(data[0 : 10])
  {
    Row{data, 10}.scale(3);
    auto increment = [=](int i) { data[i]++; };
#pragma omp target
    for (int i = 0; i < Shape().sides(); i++) increment(i);
    assert(values[0] == 1);
  }
  assert(values[3] == 4 && values[4] == 3);
}
