// The loop calls the member functions of an object. One of them reads an array, and one does not.
#include <cstdio>
#include <memory>

struct Solver {
  int n, steps = 0;
  double *field, *next;

public:
  explicit Solver(int n) : n(n), field(new double[n]()), next(new double[n]()) { field[n / 2] = 1000; }
  double centre() const { return field[n / 2]; }
  void count() { steps++; }

  void relax() {
#pragma omp target teams distribute parallel for map(to : field[0:n]) map(tofrom : next[0:n])
    for (int i = 1; i < n - 1; i++) next[i] = (field[i - 1] + field[i] + field[i + 1]) / 3;
#pragma omp target teams distribute parallel for map(tofrom : field[0:n]) map(to : next[0:n])
    for (int i = 1; i < n - 1; i++) field[i] = next[i];
  }
};

std::unique_ptr<Solver> solver;

int main(int argc, char **) {
  solver = std::make_unique<Solver>(1000 * argc);
  for (int step = 0; step < 101; step++) {
    solver->relax();
    solver->count();
    if (step % 50 == 0) printf("%a\n", solver->centre());
  }
  printf("%a\n", solver->centre());
}
