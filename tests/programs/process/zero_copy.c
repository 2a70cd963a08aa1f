// With zero copy, mapped data keeps its host address, and everything else about a mapping works as before.
// env: FERRY_ZERO_COPY=on
// run: in_place
// run: never_written
// run: private
// run: own_storage
// run: attached_later
// env: LIBOMPTARGET_TREAT_ATTACH_AUTO_AS_ALWAYS=on
// run: address_in_use
// env: LIBOMPTARGET_TREAT_ATTACH_AUTO_AS_ALWAYS=on
// exit: 134
// says: "view.data" "without zero copy"
// run: absent
// exit: 134
// says: "not present"
// run: isolated
// env: FERRY_DEVICE=isolated
// says: "FERRY_ZERO_COPY has no effect"
#include <assert.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define N 1000

int table[N];
int *current;
#pragma omp declare target(table, current)

typedef struct {
  int tag, *data;
} View;

typedef struct {
  View *view;
} Owner;

static int has_host_address(int *values) {
  uintptr_t seen = 0;
  int on_host = 1;
#pragma omp target map(tofrom : values[:N]) map(from : seen, on_host)
  seen = (uintptr_t)values, values[7]++, on_host = omp_is_initial_device();
  assert(!on_host);
  return seen == (uintptr_t)values;
}

static void in_place(void) {
  int *values = calloc(N, sizeof *values), device = omp_get_default_device();
  for (int round = 0; round < 10; round++) assert(has_host_address(values) && !omp_target_is_present(values, device));
#pragma omp target enter data map(to : values[:N])
#pragma omp target enter data map(to : values[:N])
  for (int round = 0; round < 10; round++) assert(has_host_address(values));
  assert(values[7] == 20 && omp_get_mapped_ptr(values, device) == values);
#pragma omp target exit data map(from : values[:N])
  assert(omp_target_is_present(values, device));
#pragma omp target exit data map(from : values[:N])
  assert(!omp_target_is_present(values, device));
}

// A copy or an attachment would fault on the read-only page.
static void never_written(void) {
  View *view = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int *data = (int *)(view + 1), sum = 0;
  *view = (View){3, data};
  data[2] = 4;
  assert(mprotect(view, 4096, PROT_READ) == 0);
  for (int round = 0; round < 10; round++) {
#pragma omp target data map(always, tofrom : view[:1], view->data[:8])
    {
#pragma omp target update to(view[:1]) from(data[0:4:2])
#pragma omp target map(tofrom : sum)
      sum += view->tag + view->data[2];
    }
  }
  assert(sum == 70);
}

static void stays_private(void) {
  int values[N] = {5}, sum = 0;
  for (int round = 0; round < 10; round++) {
#pragma omp target firstprivate(values) map(tofrom : sum)
    sum += values[0]++;
  }
  assert(values[0] == 5 && sum == 50);
}

// Pointers from host data into a device's own storage, and back.
static void own_storage(void) {
  int device = omp_get_default_device(), seen = 0, *values = calloc(N, sizeof *values);
#pragma omp target
  table[1] = 11;
  assert(table[1] == 0);
  View view = {1, table};
  Owner owner = {&view};
  for (int round = 0; round < 10; round++) {
#pragma omp target map(owner, owner.view[:1], owner.view->data[:N]) map(from : seen)
    seen = owner.view->data[1], owner.view->tag++;
    assert(seen == 11 && view.data == table && owner.view == &view && view.tag == round + 2);
  }

  current = values;
#pragma omp target map(tofrom : current[:N])
  current[2] = 22;
  assert(values[2] == 22);

  int *storage = omp_target_alloc(N * sizeof *storage, device);
  assert(omp_target_associate_ptr(values, storage, N * sizeof *storage, 0, device) == 0);
  view.data = values;
#pragma omp target map(view, view.data[:N])
  view.data[2] = 33;
  assert(values[2] == 22 && view.data == values);
#pragma omp target update from(values[2:1])
  assert(values[2] == 33);
}

// The structs are in use where they lie by the time that one of them gets a pointer to the device's own storage.
static void attached_later(int reveals) {
  View view = {1, table};
  Owner owner = {&view};
  int seen = 0;
#pragma omp target enter data map(to : owner, owner.view[:1])
  if (reveals) assert(omp_get_mapped_ptr(&view, omp_get_default_device()) == &view);
  for (int round = 0; round < 20; round++) {
    if (round == 10) {
#pragma omp target enter data map(to : view.data[:N])
    }
#pragma omp target map(tofrom : seen)
    table[1]++, owner.view->tag++, seen = round < 10 ? 0 : owner.view->data[1];
  }
#pragma omp target update from(view)
  assert(seen == 20 && table[1] == 0 && view.tag == 21 && view.data == table && owner.view == &view);
}

int main(int argc, char **argv) {
  int values[N] = {0};
  if (!strcmp(argv[1], "in_place")) in_place();
  if (!strcmp(argv[1], "never_written")) never_written();
  if (!strcmp(argv[1], "private")) stays_private();
  if (!strcmp(argv[1], "own_storage")) own_storage();
  if (!strcmp(argv[1], "attached_later")) attached_later(0);
  if (!strcmp(argv[1], "address_in_use")) attached_later(1);
  if (!strcmp(argv[1], "isolated")) assert(!has_host_address(values) && values[7] == 1);
  if (!strcmp(argv[1], "absent")) {
#pragma omp target map(present, to : values)
    values[0]++;
  }
}
