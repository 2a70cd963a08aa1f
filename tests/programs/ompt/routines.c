// Each device memory routine is one data operation with the caller's return address, even when a task runs it later.
// clang: 22
#include "tool.h"
#include <assert.h>
#include <stddef.h>

struct operation { int kind, from_device, to_device; void *from, *to; size_t bytes; const char *code; };
static struct operation last;
static _Atomic int count;
extern const char __executable_start[], etext[];

static void on_data(ompt_id_t target, ompt_id_t id, ompt_target_data_op_t kind, void *from, int from_device, void *to,
                    int to_device, size_t bytes, const void *code) {
  last = (struct operation){kind, from_device, to_device, from, to, bytes, code};
  count++;
}
static void start_tool(int host) { SET(target_data_op, on_data); }

static int was(int kind, void *from, int from_device, void *to, int to_device, size_t bytes) {
  static const char *previous;
  int new_place = last.code != previous && last.code >= __executable_start && last.code < etext;
  previous = last.code;
  return count-- == 1 && new_place && last.kind == kind && last.from == from && last.from_device == from_device &&
         last.to == to && last.to_device == to_device && last.bytes == bytes;
}

int main(void) {
#pragma omp target
  {}
  enum { MEMSET = 8 };
  int host = omp_get_initial_device(), a[4][4] = {0};
  void *first = omp_target_alloc(sizeof a, 1);
  assert(was(ompt_target_data_alloc, NULL, host, first, 1, sizeof a));
  void *second = omp_target_alloc(sizeof a, 2);
  assert(was(ompt_target_data_alloc, NULL, host, second, 2, sizeof a));
  omp_target_memcpy_async(first, a, sizeof a, 0, 0, 1, host, 0, NULL);
#pragma omp taskwait
  assert(was(ompt_target_data_transfer_to_device, a, host, first, 1, sizeof a));
  omp_target_memcpy(second, first, sizeof a, 0, 0, 2, 1);
  assert(was(ompt_target_data_transfer_from_device, first, 1, second, 2, sizeof a));
  size_t volume[] = {2, 3}, offsets[] = {0, 0}, shape[] = {4, 4};
  omp_target_memcpy_rect(a, second, sizeof(int), 2, volume, offsets, offsets, shape, shape, host, 2);
  assert(was(ompt_target_data_transfer_from_device, second, 2, a, host, 6 * sizeof(int)));
  omp_target_memset(first, 0, 8, 1);
  assert(was(MEMSET, NULL, host, first, 1, 8));
  omp_target_associate_ptr(a, first, sizeof a, 0, 1);
  assert(was(ompt_target_data_associate, a, host, first, 1, sizeof a));
  omp_target_disassociate_ptr(a, 1);
  assert(was(ompt_target_data_disassociate, a, host, NULL, 1, 0));
  omp_target_free(first, 1);
  assert(was(ompt_target_data_delete, first, 1, NULL, -1, 0));
  return 0;
}
