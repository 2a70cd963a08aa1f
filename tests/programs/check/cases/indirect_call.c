// Correct: a region may call a `declare target indirect` function through its host address (OpenMP 5.1), so nothing is
// reported.
// never-says: "error"
// says: "no findings"
int twice(int x) { return 2 * x; }
#pragma omp declare target enter(twice) indirect

int main(void) {
  int (*volatile chosen)(int) = twice, (*call)(int) = chosen, answer = 0;
#pragma omp target map(from : answer) firstprivate(call)
  answer = call(21);
  return answer != 42;
}
