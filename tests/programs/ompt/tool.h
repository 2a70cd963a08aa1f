// Makes the program its own OMPT tool. It defines `start_tool`, which registers callbacks with SET.
#include <omp-tools.h>
#include <omp.h>

#define SET(event, function) set_callback(ompt_callback_##event, (ompt_callback_t)function)

static void start_tool(int host);
// If `start_tool` sets this, it is called when the tool is finalised.
static void (*at_tool_end)(void);
static ompt_set_callback_t set_callback;

static int initialize_tool(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  set_callback = (ompt_set_callback_t)lookup("ompt_set_callback");
  start_tool(host);
  return 1;
}

static void finalize_tool(ompt_data_t *data) {
  if (at_tool_end) at_tool_end();
}

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {initialize_tool, finalize_tool};
  return &tool;
}
