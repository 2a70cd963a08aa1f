// OpenACC's two counts, attachments, `declare`, `host_data` and routines.
// flags: -fopenacc -fno-builtin-acc_on_device
#include <assert.h>
#include <openacc.h>
#include <stdlib.h>

int global[2] = {1, 2};
#pragma acc declare copyin(global)

#pragma acc routine seq
__attribute__((noipa)) static int second(void) { return global[1]; }

static void counts(void) {
  int a[4] = {1};
#pragma acc data copy(a)
  {
    acc_copyin(a, sizeof a), acc_copyin(a, sizeof a);
#pragma acc serial async(3)
    a[0] = 2;
#pragma acc exit data copyout(a) finalize wait(3)
    assert(a[0] == 1 && acc_is_present(a, sizeof a) && !acc_is_present(a, sizeof a + 1));
  }
  assert(a[0] == 2 && !acc_is_present(a, 1));
#pragma acc data no_create(a)
  acc_create(a, sizeof a);
  assert(acc_hostptr(acc_deviceptr(a + 1)) == a + 1 && acc_deviceptr(a) != a);
  acc_delete(a, sizeof a);
#pragma acc update self(a) if_present
}

static void *on_device(void *slot) {
  void *value;
  acc_memcpy_from_device(&value, acc_deviceptr(slot), sizeof value);
  return value;
}

static void attachments(void) {
  struct { int *data; } row = {calloc(4, sizeof(int))};
#pragma acc enter data copyin(row)
#pragma acc enter data copyin(row.data[0 : 4])
  acc_attach((void **)&row.data);
  acc_detach((void **)&row.data);
  assert(on_device(&row.data) == acc_deviceptr(row.data));
#pragma acc parallel loop present(row)
  for (int i = 0; i < 4; i++) row.data[i] = i;
  assert(row.data[3] == 0);
#pragma acc exit data copyout(row.data[0 : 4])
  assert(on_device(&row.data) == row.data && row.data[3] == 3);
#pragma acc exit data delete(row)
}

static void declared(void) {
  int local[1] = {5}, *address = local, *device;
#pragma acc declare copyin(local)
  global[1] = 20, local[0] = 50;
#pragma acc kernels
  local[0] += second() + 100 * acc_on_device(acc_device_not_host);
#pragma acc host_data use_device(address)
  device = address;
#pragma acc update device(global[0 : 2])
#pragma acc parallel deviceptr(device)
  device[0] += second();
#pragma acc update self(local)
  assert(local[0] == 127);
}

__attribute__((noipa)) static int copied_in(int value) {
  int local[1] = {value}, seen;
#pragma acc declare copyin(local)
#pragma acc serial present(local) copyout(seen)
  seen = local[0];
  return seen;
}

static void host_device(void) {
  int a[1] = {0};
  assert(acc_get_device_type() == acc_device_not_host && acc_get_num_devices(acc_device_not_host) == 4);
  acc_set_device_type(acc_device_host);
#pragma acc parallel copyin(a)
  a[0] = acc_on_device(acc_device_host);
  assert(a[0] == 1);
}

int main(void) {
  counts(), attachments(), declared();
  for (int value = 1; value < 4; value++) assert(copied_in(value) == value);
  host_device();
}
