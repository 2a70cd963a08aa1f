// Nothing can replace a libgomp that is part of the executable.
// flags: -fopenmp -static -s
// builds: pie
// exit: 126
// says: "libgomp linked in statically"
int main(void) {
#pragma omp target
  ;
}
