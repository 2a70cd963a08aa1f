// A strided update moves exactly its elements, at every rank and element size, with constant and variable bounds.
#include "../check.h"

#define PRAGMA(text) _Pragma(#text)

// Moves `section` each way. `chosen` says whether it holds the element whose indices are i, j, k and l.
#define MOVES(type, shape, I, J, K, L, section, chosen)                                  \
  do {                                                                                   \
    type m shape, *flat = (type *)m;                                                     \
    for (int n = 0; n < I * J * K * L; n++) flat[n] = 1;                                 \
    PRAGMA(omp target enter data map(to : m))                                            \
    for (int n = 0; n < I * J * K * L; n++) flat[n] = 2;                                 \
    PRAGMA(omp target update from(m section))                                            \
    for (int n = 0; n < I * J * K * L; n++) {                                            \
      int i = n / (J * K * L), j = n / (K * L) % J, k = n / L % K, l = n % L;            \
      CHECK(flat[n] == ((chosen) ? 1 : 2)), flat[n] = 3;                                 \
    }                                                                                    \
    PRAGMA(omp target update to(m section))                                              \
    PRAGMA(omp target exit data map(from : m))                                           \
    for (int n = 0; n < I * J * K * L; n++) {                                            \
      int i = n / (J * K * L), j = n / (K * L) % J, k = n / L % K, l = n % L;            \
      CHECK(flat[n] == ((chosen) ? 3 : 1));                                              \
    }                                                                                    \
  } while (0)

#define RANK_1(type, I, section, chosen) MOVES(type, [I], I, 1, 1, 1, section, chosen)
#define RANK_2(type, I, J, section, chosen) MOVES(type, [I][J], I, J, 1, 1, section, chosen)
#define RANK_3(type, I, J, K, section, chosen) MOVES(type, [I][J][K], I, J, K, 1, section, chosen)
#define RANK_4(type, I, J, K, L, section, chosen) MOVES(type, [I][J][K][L], I, J, K, L, section, chosen)

__attribute__((optnone)) int main(void) {
  int one = 1, two = 2, three = 3;
  RANK_2(int, 6, 8, [1:2][1:3:2], (i == 1 || i == 2) && j % 2 && j < 6);
  RANK_2(double, 6, 4, [0:3:2][1:2], i % 2 == 0 && (j == 1 || j == 2));
  RANK_2(short, 5, 7, [0:2:3][2:three], i % 3 == 0 && j >= 2 && j < 5);
  RANK_2(int, 6, 4, [0:three:2][0:1], i % 2 == 0 && j == 0);
  RANK_3(int, 4, 3, 6, [0:2:2][1:2][1:2:3], i % 2 == 0 && j > 0 && j < 3 && k % 3 == 1);
  RANK_4(long, 3, 4, 2, 5, [1:2][0:2:3][0:2][0:3:2], i > 0 && j % 3 == 0 && l % 2 == 0);
  RANK_2(int, 6, 8, [0:2:three][2:2:two], i % 3 == 0 && (j == 2 || j == 4));

  // In these a dimension's record looks like the one that closes the list.
  RANK_3(float, 4, 3, 5, [0:2:2][1:1][0:1], i % 2 == 0 && j == 1 && k == 0);
  RANK_3(float, 4, 3, 5, [0:2:2][2:1][0:one], i % 2 == 0 && j == 2 && k == 0);
  RANK_3(int, 4, 3, 5, [0:2:2][0:1][1:two:2], i % 2 == 0 && j == 0 && k % 2);
  RANK_3(double, 4, 3, 2, [2:1][0:1:2][0:two], i == 2 && j == 0);
  RANK_2(char, 4, 8, [1:1][0:3:1], i == 1 && j < 3);
  RANK_3(char, 4, 4, 2, [0:2:2][0:1][1:1], i % 2 == 0 && j == 0 && k == 1);

  // One-byte elements look the same from every compiler, and their offsets mean different things.
  RANK_2(char, 5, 8, [2:2][1:3:2], (i == 2 || i == 3) && j % 2 && j < 6);

#if __clang_major__ >= 23
  RANK_2(int, 6, 8, [1:2:2][1:3:2], (i == 1 || i == 3) && j % 2 && j < 6);
  RANK_2(char, 6, 8, [1:2:three][2:2:two], (i == 1 || i == 4) && (j == 2 || j == 4));
  RANK_1(short, 12, [1:3:three], i % 3 == 1 && i < 8);
#endif

  // Older compilers send these as contiguous.
#if __clang_major__ >= 22
  RANK_2(char, 4, 8, [0:2:2][0:two], i % 2 == 0 && j < 2);
  RANK_1(char, 12, [2:4:3], i % 3 == 2);
  RANK_1(float, 12, [1:one:2], i == 1);
  RANK_1(double, 12, [three:three:3], i && i % 3 == 0);

  struct { int count; float x[8]; } s = {0};
  float *p = calloc(8, sizeof *p);
#pragma omp target data map(to : s, p[0:8])
  {
    for (int i = 0; i < 8; i++) s.x[i] = p[i] = 1;
#pragma omp target update from(s.x[1:3:2])
#pragma omp target update from(p[1:three:2])
    for (int i = 0; i < 8; i++) CHECK(s.x[i] == (i % 2 == 0 || i == 7) && p[i] == s.x[i]);
  }
  free(p);
#endif
}
