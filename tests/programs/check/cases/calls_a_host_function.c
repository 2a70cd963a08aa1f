// Mistake: a kernel calls a host function through a pointer.
// exit: 23
// says: "leads to a host function" "indirect"
static int twice(int x) { return 2 * x; }

int main(void) {
  int (*volatile chosen)(int) = twice, (*call)(int) = chosen, answer = 0;
#pragma omp target map(from : answer) firstprivate(call)
  answer = call(21); // <- here
  return answer;
}
