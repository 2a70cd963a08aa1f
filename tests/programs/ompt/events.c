// Prints one line for each OMPT event, in the form that $FORM names. It runs on LLVM's runtime too, to be compared.
// Addresses are printed as names, and the program checks what a line cannot show.
// clang: 19
#include "tool.h"
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 1000, DEVICE = 1 };
static int a[N], b[N], c[N];
static struct { int n, *p; } s = {N, c};
extern const char __executable_start[], etext[];

static const char *name(const void *address) {
  if (!address) return "null";
  return address == a ? "a" : address == b ? "b" : address == c ? "c" : address == &s ? "s" : "other";
}
static const char *from(const void *code) {
  return (const char *)code >= __executable_start && (const char *)code < etext ? "program" : "elsewhere";
}
static void print_data(int end, int kind, void *source, int source_device, void *to, int to_device, size_t bytes,
                       const void *code) {
  printf("data %d end=%d %s@%d -> %s@%d bytes=%zu from=%s\n", kind, end, name(source), source_device, name(to),
         to_device, bytes, from(code));
}

static ompt_id_t region, operation;

static void on_target(ompt_target_t kind, ompt_scope_endpoint_t end, int device, ompt_data_t *task, ompt_id_t id,
                      const void *code) {
  assert(task && (end == ompt_scope_begin || id == region));
  region = end == ompt_scope_begin ? id : 0;
  printf("target %d end=%d device=%d from=%s\n", kind, end, device, from(code));
}
static void on_data(ompt_id_t id, ompt_id_t op, ompt_target_data_op_t kind, void *source, int source_device, void *to,
                    int to_device, size_t bytes, const void *code) {
  assert(id == region && op > operation);
  operation = op;
  // LLVM does not give an allocation's address in this form.
  print_data(0, kind, source, source_device, kind == ompt_target_data_alloc ? NULL : to, to_device, bytes, code);
}
static void on_submit(ompt_id_t id, ompt_id_t op, unsigned teams) {
  assert(id == region && op > operation);
  operation = op;
  printf("submit teams=%u\n", teams);
}

static void on_target_emi(ompt_target_t kind, ompt_scope_endpoint_t end, int device, ompt_data_t *task,
                          ompt_data_t *target_task, ompt_data_t *target, const void *code) {
  static int regions;
  assert(target_task && target->value == region);
  if (end == ompt_scope_begin) target->value = ++regions;
  on_target(kind, end, device, task, target->value, code);
}
static void pair(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *op) {
  if (end == ompt_scope_begin) *op = ++operation;
  assert(*op == operation && target->value == region);
}
static void on_data_emi(ompt_scope_endpoint_t end, ompt_data_t *target_task, ompt_data_t *target, ompt_id_t *op,
                        ompt_target_data_op_t kind, void *source, int source_device, void *to, int to_device,
                        size_t bytes, const void *code) {
  pair(end, target, op);
  print_data(end, kind, source, source_device, to, to_device, bytes, code);
  // The two calls enclose the copy.
  if (kind == ompt_target_data_transfer_from_device && to == b) printf("data b[1]=%d\n", b[1]);
}
static void on_submit_emi(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *op, unsigned teams) {
  pair(end, target, op);
  printf("submit end=%d teams=%u\n", end, teams);
}

static void on_initialize(int device, const char *type, ompt_device_t *handle, ompt_function_lookup_t lookup,
                          const char *documentation) {
  assert(type && handle && lookup);
  printf("device %d initialize\n", device);
}
static void on_load(int device, const char *file, int64_t offset, void *vma, size_t bytes, void *host, void *address,
                    uint64_t module) {
  assert(bytes > 4 && !memcmp(host, "\177ELF", 4));
  printf("device %d load\n", device);
}
static void on_unload(int device, uint64_t module) { printf("device %d unload\n", device); }
static void on_finalize(int device) { printf("device %d finalize\n", device); }

static void on_tool_end(void) { puts("tool finalize"); }
static void start_tool(int host) {
  SET(device_initialize, on_initialize), SET(device_load, on_load);
  SET(device_unload, on_unload), SET(device_finalize, on_finalize);
  if (getenv("FORM") && !strcmp(getenv("FORM"), "plain"))
    SET(target, on_target), SET(target_data_op, on_data), SET(target_submit, on_submit);
  else
    SET(target_emi, on_target_emi), SET(target_data_op_emi, on_data_emi), SET(target_submit_emi, on_submit_emi);
  at_tool_end = on_tool_end;
}

int main(void) {
  int host = omp_get_initial_device(), on_host = 1, private[N] = {7};
  a[1] = 5;
#pragma omp target device(DEVICE) map(to : a) map(from : b, on_host)
  b[1] = a[1], on_host = omp_is_initial_device();
#pragma omp target enter data device(DEVICE) map(to : a) map(alloc : b)
#pragma omp target teams device(DEVICE) num_teams(2)
  if (omp_get_team_num() == 0) b[1] = a[1] + 1;
#pragma omp target update device(DEVICE) from(b)
#pragma omp target exit data device(DEVICE) map(release : a, b)
#pragma omp target device(DEVICE) firstprivate(private) map(from : a[0:1])
  a[0] = private[0];
#pragma omp target data device(DEVICE) map(to : s, s.p[0:N])
  {}

  void *block = omp_target_alloc(sizeof a, DEVICE);
  omp_target_memcpy(block, a, sizeof a, 0, 0, DEVICE, host);
  omp_target_memcpy(c, block, sizeof a, 0, 0, host, DEVICE);
  omp_target_free(block, DEVICE);
  return on_host || b[1] != 6 || c[0] != 7;
}
