// A virtual call on a mapped object that cannot work is explained as one, and not as a pointer that wants a section.
// exit: 23
// says: "virtual"
// never-says: "map a section of the pointer"
struct Shape { virtual int corners() const { return 0; } };
struct Square : Shape { int corners() const override { return 4; } };
int main() {
  Square sq;
  Shape *volatile hide = &sq;
  Shape *s = hide;
  int got = 0;
#pragma omp target data map(to : sq)
#pragma omp target map(from : got)
  got = s->corners();
  return got != 4;
}
