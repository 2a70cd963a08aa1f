// GCC drops a declared scalar from an update that names other data too, and ferry says so.
// flags: -fopenacc
// builds: fixed unlisted
// says: "`scale` differs between host and device"
int scale;
#pragma acc declare create(scale)

#pragma acc routine seq
__attribute__((noipa)) static int scaled(int value) { return scale * value; }

int main(void) {
  int values[1] = {1};
#pragma acc data copy(values)
  {
    scale = 2;
#pragma acc update device(values, scale)
#pragma acc serial
    values[0] = scaled(values[0]);
  }
}
