// A virtual call on an object that the host has made reaches the device's own function, on each device.
// clang: 23
// links: ferry
#include "../check.h"

#pragma omp begin declare target
int calls;

struct Shape {
  virtual int sides() const { return calls++, 0; }
};
struct Coloured {
  virtual int colour() const = 0;
};
struct Square : Shape, Coloured {
  int shade = 7;
  int sides() const override { return omp_is_initial_device() ? -1 : 4 + calls++; }
  int colour() const override { return omp_is_initial_device() ? -1 : shade; }
};
#pragma omp end declare target

int main() {
  Square square;
  Shape *shape = &square;
  Coloured *coloured = &square;
  for (int device = 0; device < 2 && device < omp_get_num_devices(); device++) {
    int sides[2], colour, made_there;
#pragma omp target device(device) map(to : square) map(from : sides, colour, made_there)
    {
      sides[0] = shape->sides(), sides[1] = shape->sides(), colour = coloured->colour();
      Square local;
      Shape *volatile own = &local;
      made_there = own->sides();
    }
    CHECK(sides[0] == 4 && sides[1] == 5 && colour == 7 && made_there == 6);
  }
}
