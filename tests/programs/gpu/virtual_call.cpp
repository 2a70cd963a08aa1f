// A virtual call on a mapped object reaches the GPU's version of the function, through any base and any slot.
// clang: 23
#include "gpu.h"

struct Tariff {
  virtual int price(int units) const { return units * ON_GPU; }
  virtual int minimum() const { return 3 * ON_GPU; }
};

struct Labelled {
  virtual int label() const { return 0; }
};

struct Bulk : Tariff, Labelled {
  int rebate = 5;
  int price(int units) const override { return (2 * units - rebate) * ON_GPU; }
  int label() const override { return 100 * rebate * ON_GPU; }
};

int main(void) {
  Bulk bulk;
  Tariff plain, *volatile tariffs[] = {&bulk, &plain};
  Labelled *volatile second_base = &bulk;
  for (int device = 0; device < omp_get_num_devices(); device++)
    for (int which = 0; which < 2; which++) {
      Tariff *chosen = tariffs[which];
      Labelled *labelled = second_base;
      int price = 0, minimum = 0, label = 0;
#pragma omp target device(device) map(to : bulk, plain) map(from : price, minimum, label)
      price = chosen->price(10), minimum = chosen->minimum(), label = labelled->label();
      CHECK(price == (which ? 10 : 15) && minimum == 3 && label == 500);
    }
  CHECK(omp_get_num_devices() > 0);
  return 0;
}
