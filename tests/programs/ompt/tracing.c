// Device tracing fills the tool's buffers in order, obeys pause and the choice of events, and flushes at exit.
// clang: 19
// says: "traced to the end"
#include "tool.h"
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define ENTRIES(X)                                                                                                     \
  X(set_trace_ompt) X(start_trace) X(pause_trace) X(flush_trace) X(stop_trace) X(advance_buffer_cursor)                \
  X(get_record_type) X(get_record_ompt) X(get_device_time) X(translate_time) X(get_device_num_procs)
#define DECLARE(name) static ompt_##name##_t name;
#define FIND(name) assert(name = (ompt_##name##_t)lookup("ompt_" #name));
ENTRIES(DECLARE)

static ompt_device_t *device;
static ompt_record_ompt_t records[1000];
static int count, lent, finalized;

static void request(int number, ompt_buffer_t **buffer, size_t *bytes) {
  *buffer = malloc(*bytes = 3 * sizeof *records + 10);
  lent++;
}
static void complete(int number, ompt_buffer_t *buffer, size_t bytes, ompt_buffer_cursor_t cursor, int owned) {
  assert(number == 0 && owned && bytes && !finalized);
  do {
    assert(get_record_type(buffer, cursor) == ompt_record_ompt);
    records[count++] = *get_record_ompt(buffer, cursor);
  } while (advance_buffer_cursor(device, buffer, bytes, cursor, &cursor));
  flush_trace(device);
  free(buffer);
  lent--;
}
static void on_initialize(int number, const char *type, ompt_device_t *handle, ompt_function_lookup_t lookup,
                          const char *documentation) {
  ENTRIES(FIND)
  device = handle;
  assert(set_trace_ompt(device, 1, 0) == ompt_set_always && get_device_num_procs(device) > 0);
  assert(set_trace_ompt(device, 1, ompt_callback_parallel_begin) == ompt_set_never);
  assert(start_trace(device, request, complete));
}
static void on_finalize(int number) { finalized++; }
static void on_tool_end(void) {
  if (finalized == 1 && count == 1 && !lent) fputs("traced to the end\n", stderr);
}
static void start_tool(int host) {
  SET(device_initialize, on_initialize), SET(device_finalize, on_finalize);
  at_tool_end = on_tool_end;
}

static int flushed(void) {
  assert(flush_trace(device) && !lent);
  int records = count;
  count = 0;
  return records;
}
static void launch(void) {
#pragma omp target
  {}
}

int main(void) {
  int a[100] = {0};
  double before = omp_get_wtime();
#pragma omp target teams num_teams(2) map(a)
  a[omp_get_team_num()] = 1;
  double after = omp_get_wtime();

  assert(flushed() == 7);
  enum { TARGET = ompt_callback_target, DATA = ompt_callback_target_data_op, SUBMIT = ompt_callback_target_submit };
  int types[] = {TARGET, DATA, DATA, SUBMIT, DATA, DATA, TARGET};
  for (int i = 0; i < 7; i++) {
    assert(records[i].type == types[i] && records[i].target_id && records[i].target_id == records[0].target_id);
    assert(i == 0 || records[i].time >= records[i - 1].time);
  }
  ompt_record_target_data_op_t upload = records[2].record.target_data_op;
  assert(upload.optype == ompt_target_data_transfer_to_device && upload.src_addr == a && upload.bytes == sizeof a);
  assert(upload.dest_addr == records[1].record.target_data_op.dest_addr && upload.dest_device_num == 0);
  assert(upload.src_device_num == omp_get_initial_device() && upload.codeptr_ra == records[0].record.target.codeptr_ra);
  ompt_record_target_kernel_t kernel = records[3].record.target_kernel;
  assert(kernel.requested_num_teams == 2 && kernel.granted_num_teams == 2 && kernel.host_op_id != upload.host_op_id);
  assert(upload.end_time <= records[3].time && records[3].time < kernel.end_time);
  assert(kernel.end_time < get_device_time(device) && records[6].record.target.endpoint == ompt_scope_end);
  double ended = translate_time(device, kernel.end_time);
  assert(before - 5 < ended && ended < after + 5);

  pause_trace(device, 1), launch();
  assert(flushed() == 0);
  pause_trace(device, 0), launch();
  assert(flushed() == 3);

  set_trace_ompt(device, 0, 0), set_trace_ompt(device, 1, ompt_callback_target_submit_emi);
#pragma omp parallel for num_threads(4)
  for (int i = 0; i < 200; i++) launch();
  assert(stop_trace(device) && count == 200 && records[199].type == ompt_callback_target_submit_emi);
  count = 0, launch();
  assert(flushed() == 0);

  start_trace(device, request, complete), launch();
  return 0;
}
