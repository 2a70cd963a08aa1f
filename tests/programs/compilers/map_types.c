// Each map type and modifier, and each way that a pointer reaches a region.
#include "../check.h"

static void counts_decide_copies(void) {
  int a[4] = {1, 1, 1, 1};
#pragma omp target enter data map(to : a)
  a[0] = 2;
#pragma omp target enter data map(to : a)
#pragma omp target map(tofrom : a)
  CHECK(a[0] == 1), a[1] = 3;
  CHECK(a[1] == 1);
#pragma omp target map(always, to : a[0:1]) map(always, from : a[1:1])
  CHECK(a[0] == 2), a[2] = 4;
  CHECK(a[1] == 3 && a[2] == 1);
#pragma omp target exit data map(from : a)
  CHECK(a[2] == 1 && PRESENT(a));
#pragma omp target enter data map(present, alloc : a[1:2])
#pragma omp target exit data map(delete : a[3:1])
  CHECK(a[2] == 1 && !PRESENT(a));
#pragma omp target exit data map(from : a)
#pragma omp target update from(a)
  CHECK(a[2] == 1);
}

static void hold_is_a_second_count(void) {
#if __clang_major__ >= 14
  int x = 1;
#pragma omp target data map(ompx_hold, tofrom : x)
  {
#pragma omp target enter data map(to : x)
#pragma omp target exit data map(delete : x)
#pragma omp target exit data map(from : x)
#pragma omp target map(present, alloc : x)
    x = 2;
    CHECK(x == 1);
#pragma omp target enter data map(to : x)
  }
  CHECK(x == 1 && PRESENT(&x));
#pragma omp target exit data map(from : x)
  CHECK(x == 2 && !PRESENT(&x));
#endif
}

struct holder {
  char before;
  double *data;
  int count;
  struct holder *next;
  int after[3];
};

static void members_and_their_pointers(void) {
  double data[8] = {0, 1, 2, 3, 4, 5, 6, 7}, more[2] = {8, 9};
  struct holder inner = {.data = more}, s = {'x', data, 4, &inner, {1, 2, 3}};
#pragma omp target map(to : s.count) map(tofrom : s.data[2:4], s.after[1:2])
  for (int i = 2; i < 2 + s.count; i++) s.data[i] += 10, s.after[2] = s.after[1];
  CHECK(s.data == data && data[1] == 1 && data[2] == 12 && data[5] == 15 && data[6] == 6 && s.after[2] == 2);

#pragma omp target enter data map(to : s)
#pragma omp target enter data map(to : s.next[0:1])
#pragma omp target enter data map(to : inner.data[0:2])
  more[1] = -1;
#pragma omp target update to(s, inner)
#pragma omp target
  CHECK(s.next->data[1] == 9), s.next->data[0] = s.count = 20;
#pragma omp target exit data map(from : inner.data[0:2])
#pragma omp target exit data map(from : s.next[0:1])
#pragma omp target exit data map(from : s)
  CHECK(more[0] == 20 && s.count == 20 && s.next == &inner && inner.data == more);
  CHECK(!PRESENT(&s) && !PRESENT(&inner) && !PRESENT(more));
}

static void members_that_came_apart_leave_together(void) {
  double data[2] = {0};
  struct holder inner = {0}, s = {.data = data, .next = &inner};
#pragma omp target enter data map(to : s.data[0:2])
#pragma omp target enter data map(to : s.next[0:1])
#pragma omp target exit data map(from : s.data[0:2], s.next[0:1])
  CHECK(!PRESENT(data) && !PRESENT(&inner) && !PRESENT(&s.data) && !PRESENT(&s.next));
}

static int *global_pointer;

static void pointers_find_their_sections(void) {
  int a[16] = {[8] = 8}, *base = a, *inside = a + 9;
  global_pointer = a;
#pragma omp target data map(tofrom : base[8:4])
  {
#pragma omp target
    base[10] = base[8], *inside = 9;
#pragma omp target map(inside[0:0])
    inside[2] = 11;
#pragma omp target map(global_pointer[8:4])
    global_pointer[8]++;
    CHECK(a[8] == 8);
  }
  CHECK(a[8] == 9 && a[9] == 9 && a[10] == 8 && a[11] == 11 && global_pointer == a && !PRESENT(&global_pointer));

#pragma omp target enter data map(to : a)
#pragma omp target exit data map(release : base[0:0])
  CHECK(!PRESENT(a));
}

static void device_addresses(void) {
  int a[4] = {1, 2, 3, 4}, *p = a, *on_device, x = 5, *x_on_device;
#pragma omp target data map(tofrom : p[1:3], x)
  {
#pragma omp target data use_device_ptr(p) use_device_addr(x)
    on_device = p, x_on_device = &x;
    CHECK(p == a && on_device != a && x_on_device != &x);
#pragma omp target is_device_ptr(on_device, x_on_device)
    on_device[3] = on_device[1] + *x_on_device;
  }
  CHECK(a[3] == 7 && !PRESENT(a + 1) && !PRESENT(&x));
#pragma omp target data map(tofrom : p[0:4]) use_device_ptr(p)
#pragma omp target is_device_ptr(p)
  p[0] = 8;
  CHECK(a[0] == 8 && !PRESENT(a));
}

static void private_data(int length) {
  struct { char bytes[3]; } odd = {{1, 2, 3}};
  _Alignas(256) double large[5000] = {[4999] = 7};
  float small = 1.5f;
  long double wide = 2.5L;
  int scratch = 1, varying[length];
  varying[length - 1] = 4;
#pragma omp target data map(to : large)
  {
    large[4999] = 8;
#pragma omp target firstprivate(odd, large, small, wide, varying) private(scratch)
    {
      CHECK(odd.bytes[2] == 3 && large[4999] == 8 && small == 1.5f && wide == 2.5L && varying[length - 1] == 4);
      odd.bytes[2] = large[4999] = small = wide = scratch = varying[length - 1] = 0;
    }
  }
  CHECK(odd.bytes[2] == 3 && large[4999] == 8 && small == 1.5f && scratch == 1 && varying[length - 1] == 4);
}

int main(int argc, char **argv) {
  // A directive that comes often enough takes a shorter way through the runtime.
  for (int round = 0; round < 8; round++) {
    counts_decide_copies();
    hold_is_a_second_count();
    members_and_their_pointers();
    members_that_came_apart_leave_together();
    pointers_find_their_sections();
    device_addresses();
    private_data(argc + 6);
  }
}
