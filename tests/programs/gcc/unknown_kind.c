// A map kind from a later compiler is refused.
// flags: -fopenmp
// builds: pie
// exit: 134
// says: "map kind 0x7e"
#include <stddef.h>

void GOMP_target_data_ext(int, size_t, void *, void *, void *);

int main(void) {
  int value = 0;
  GOMP_target_data_ext(-1, 1, (void *[]){&value}, (size_t[]){sizeof value}, (unsigned short[]){0x7e});
}
