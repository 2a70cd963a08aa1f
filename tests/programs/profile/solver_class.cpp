// The loop is a member function's, the arrays are members, and another member function reads one.
#include <cstdio>
#include <memory>
#include <vector>

class Solver {
  std::vector<double> field_;
  std::unique_ptr<double[]> next_;

  void relax() {
    double *field = field_.data(), *next = next_.get();
    int n = field_.size();
#pragma omp target teams distribute parallel for map(to : field[0:n]) map(tofrom : next[0:n])
    for (int i = 1; i < n - 1; i++) next[i] = (field[i - 1] + field[i] + field[i + 1]) / 3;
#pragma omp target teams distribute parallel for map(tofrom : field[0:n]) map(to : next[0:n])
    for (int i = 1; i < n - 1; i++) field[i] = next[i];
  }

public:
  explicit Solver(int n) : field_(n), next_(new double[n]()) { field_[n / 2] = 1000; }
  double centre() const { return field_[field_.size() / 2]; }

  void run() {
    for (int step = 0; step < 101; step++) {
      relax();
      if (step % 50 == 0) printf("%a\n", centre());
    }
  }
};

int main(int argc, char **) {
  Solver solver(1000 * argc);
  solver.run();
  printf("%a\n", solver.centre());
}
