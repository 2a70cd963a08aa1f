// Correct: the host polls for a deferred region's result, and another region runs until the host tells it to stop.
// says: "no findings"
int main(void) {
  static volatile int done;
  int stop = 0;
#pragma omp target nowait map(from : done)
  done = 1;
  while (!done) {}
#pragma omp target enter data map(to : stop)
#pragma omp target nowait map(alloc : stop)
  while (!*(volatile int *)&stop) {}
  int *device_stop = 0, one = 1;
#pragma omp target data use_device_addr(stop)
  device_stop = &stop;
#pragma omp target is_device_ptr(device_stop)
  *device_stop = one;
#pragma omp taskwait
#pragma omp target exit data map(delete : stop)
}
