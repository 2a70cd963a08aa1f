// Without -g, an item's size tells where its records end, whatever lies on the stack behind them.
// flags: -g0
// clang: 22
#include "../check.h"

int main(int argc, char **argv) {
  char cube[4][3][6], *all = (char *)cube;
  int row[12];
  for (int count = argc - 1; count < 4; count++) {
    memset(cube, 1, sizeof cube), memset(row, 1, sizeof row);
#pragma omp target data map(to : cube, row)
    {
      memset(cube, 0, sizeof cube), memset(row, 0, sizeof row);
#pragma omp target update from(cube[0 : 2 : 2][0 : 1][1 : count])
#pragma omp target update from(row[3 : count : 2])
    }
    for (int i = 0; i < 72; i++) CHECK(all[i] == (i % 36 >= 1 && i % 36 <= count));
    for (int i = 0; i < 12; i++) CHECK(!row[i] == !(i >= 3 && i % 2 && i < 3 + 2 * count));
  }
}
