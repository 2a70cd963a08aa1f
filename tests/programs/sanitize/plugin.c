// A library that is opened later has a parallel region of the host before its first kernel.
// sanitize: thread
// plugin: yes
// run: opened
// never-says: "Sanitizer:" "warning"
#ifdef PLUGIN
static int cells[512];

int work(void) {
  int sum = 0;
#pragma omp parallel for reduction(+ : sum) num_threads(2)
  for (int i = 0; i < 512; i++) sum += cells[i] = i;
#pragma omp target teams distribute parallel for map(to : cells) reduction(+ : sum)
  for (int i = 0; i < 512; i++) sum -= cells[i]++;
  return sum != 0 || cells[5] != 5;
}
#else
#include <dlfcn.h>

int main(void) { return ((int (*)(void))dlsym(dlopen("./plugin.so", RTLD_NOW), "work"))(); }
#endif
