// Regions that get no device have not been checked.
// env: OMP_TARGET_OFFLOAD=disabled
// exit: 24
// says: "have run on the host" "incomplete"
// never-says: "no findings"
int main(void) {
  int x = 0;
#pragma omp target map(x)
  x++;
  return x != 1;
}
