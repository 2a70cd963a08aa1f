// The program and a library share one device copy of the library's variable.
// flags: -fopenmp
// plugin: linked
#pragma omp declare target
extern int counter;
int read_counter(void);
#pragma omp end declare target
void count_on_device(void);

#ifdef PLUGIN
int counter = 1;
int read_counter(void) { return counter; }

void count_on_device(void) {
#pragma omp target
  counter += 10;
}
#else
int main(void) {
  int seen;
  counter = 5000;
  count_on_device();
#pragma omp target map(from : seen)
  counter += 100, seen = read_counter();
  if (seen != 111 || read_counter() != 5000) return 1;
#pragma omp target update from(counter)
  return counter != 111;
}
#endif
