// Small, large and strided copies move exactly their bytes.
#include "gpu.h"

typedef struct {
  int count;
  double *values;
} Vector;

static void check_small(void) {
  char odd[3] = {1, 2, 3}, untouched[5] = {9, 9, 9, 9, 9};
  short private_a[3] = {10, 20, 30};
  long private_b[2] = {100, 200}, result = 0;
  double values[4] = {1, 2, 3, 4};
  Vector vector = {4, values};
#pragma omp target map(tofrom : odd, vector, vector.values[ : 4]) map(to : untouched) map(from : result) \
    firstprivate(private_a, private_b)
  {
    result = (odd[2] + untouched[4] + private_a[2] + private_b[1] + vector.values[3]) * ON_GPU;
    odd[0] = untouched[0] = private_a[0] = vector.values[0] = vector.count = 7;
  }
  CHECK(result == 246 && odd[0] == 7 && untouched[0] == 9 && private_a[0] == 10);
  CHECK(vector.count == 7 && vector.values == values && values[0] == 7 && values[1] == 2);
}

static unsigned char pattern(size_t index) { return index % 251 + (index >> 20); }

static void check_large(size_t size) {
  unsigned char *block = malloc(size + 2), *bytes = block + 1;
  block[0] = block[size + 1] = 77;
  for (size_t i = 0; i < size; i++) bytes[i] = pattern(i);
#pragma omp target teams distribute parallel for map(tofrom : bytes[ : size])
  for (size_t i = 0; i < size; i += 4099) bytes[i] += ON_GPU;
  for (size_t i = 0; i < size; i++) CHECK(bytes[i] == (unsigned char)(pattern(i) + (i % 4099 == 0)));
  CHECK(block[0] == 77 && block[size + 1] == 77);
  free(block);
}

enum { X = 6, Y = 40, Z = 50 };
static int grid[X][Y][Z];

static void fill_grid(int sign) {
  for (int i = 0; i < X * Y * Z; i++) grid[i / Z / Y][i / Z % Y][i % Z] = sign * (i + 1);
}

static void check_strided_updates(void) {
  fill_grid(1);
#pragma omp target enter data map(to : grid)
  fill_grid(-1);
#pragma omp target update to(grid[0 : 3 : 2][0 : 20 : 2][5 : 10])
  memset(grid, 0, sizeof grid);
#pragma omp target update from(grid[0 : X : 1][0 : Y : 1][7 : 1])
  for (int i = 0; i < X * Y * Z; i++) {
    int x = i / Z / Y, y = i / Z % Y, z = i % Z;
    CHECK(grid[x][y][z] == (z != 7 ? 0 : x % 2 || y % 2 ? i + 1 : -i - 1));
  }
#pragma omp target exit data map(delete : grid)
}

static void check_rectangle(void) {
  static int box[3][8][9];
  size_t volume[] = {3, 8, 9}, shape[] = {X, Y, Z}, corner[] = {2, 30, 11}, origin[] = {0, 0, 0};
  int host = omp_get_initial_device(), *device = omp_target_alloc(sizeof box, 0);
  fill_grid(1);
  CHECK(omp_target_memcpy_rect(device, grid, sizeof(int), 3, volume, origin, corner, volume, shape, 0, host) == 0);
  CHECK(omp_target_memcpy(box, device, sizeof box, 0, 0, host, 0) == 0);
  for (int i = 0; i < 3 * 8 * 9; i++)
    CHECK(box[i / 72][i / 9 % 8][i % 9] == grid[2 + i / 72][30 + i / 9 % 8][11 + i % 9]);
  omp_target_free(device, 0);
}

int main(int argc, char **argv) {
  for (int round = 0; round < 2; round++) check_small();
  for (size_t size = 8191; size < 50 << 20; size = size * 17 + 1) check_large(size);
  // LLVM's runtime gets these wrong, so they are left out for a comparison with it.
  if (argc == 1) check_strided_updates();
  check_rectangle();
  return 0;
}
