// One forgotten `exit data` is one finding, however many arrays its `enter data` names.
// says: "1 warning"
int main(void) {
  static double a[8], b[8], c[8], d[8], e[8];
#pragma omp target enter data map(to : a, b, c, d, e)
}
