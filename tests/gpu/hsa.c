// A stand-in for AMD's HSA runtime, as far as LLVM's plugin uses it. It moves data, and runs no kernel.
//
// Work is done only when a signal is waited for, and the host faults on a device address. Each dispatch adds a line to
// $STAND_IN_LOG: its shape, its arguments with the first word that each points to, and the device environment.
// $STAND_IN_AMD names the architecture of both GPUs. HSA_XNACK=1 lets them reach host memory.
#define _GNU_SOURCE
#include <elf.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ERROR = 0x1000, OUT_OF_RESOURCES = 0x1008, INVALID_SYMBOL_NAME = 0x1013 };
enum { CPU = 1, LAST_GPU = 3, HOST_POOL = 1, DEVICE_POOL = 2, GROUP_POOL = 3, DISPATCH = 2, SLOTS = 512 };
#define DEVICE_TAG (UINT64_C(0x5a) << 48)
#define CAPACITY (UINT64_C(1) << 30)
#define GIVE(type, ...) return *(type *)value = (type){__VA_ARGS__}, 0
#define GIVE_TEXT(...) return sprintf(value, __VA_ARGS__), 0

typedef union {
  struct {
    uint16_t header, setup, block[3], unused;
    uint32_t grid[3], private_bytes, group_bytes;
    struct Symbol *kernel;
    uint64_t *arguments, reserved;
    struct Signal *done;
  };
  struct {
    uint64_t first;
    struct Signal *after[5];
  };
} Packet;

typedef struct {
  uint32_t type, features;
  Packet *packets;
  struct Signal *doorbell;
  uint32_t size, unused;
  uint64_t id, written;
  struct Signal *barrier;
} Queue;

typedef struct Signal {
  _Atomic int64_t value;
  Queue *queue;
} Signal;

typedef struct Symbol {
  const char *name;
  char *bytes;
  uint32_t size;
  struct Executable *executable;
} Symbol;

typedef struct Executable {
  char *memory;
  Symbol *symbols;
  size_t count;
} Executable;

typedef struct Work {
  Signal *after[5], *done;
  Packet packet;
  void *to, *from;
  size_t len;
  bool (*handler)(int64_t, void *);
  struct Work *next;
} Work;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Work *waiting;

static bool is_device(uint64_t address) { return address >> 48 == DEVICE_TAG >> 48; }
static void *place(const void *address) { return (void *)((uint64_t)address & ~DEVICE_TAG); }
static const char *architecture(void) { return getenv("STAND_IN_AMD") ?: "gfx90a"; }
static bool has_xnack(void) { return !strcmp(getenv("HSA_XNACK") ?: "", "1"); }

static Symbol *find(Executable *executable, const char *name) {
  for (size_t i = 0; i < executable->count; i++)
    if (!strcmp(executable->symbols[i].name, name)) return &executable->symbols[i];
  return NULL;
}

static void print_word(FILE *log, uint64_t word) {
  if (is_device(word)) fputs(" @", log);
  else fprintf(log, " %" PRIx64, word);
}

static void note(const Packet *packet) {
  FILE *log = fopen(getenv("STAND_IN_LOG") ?: "/dev/null", "a");
  fprintf(log, "kernel %s blocks %u threads %u shared %u arguments", packet->kernel->name,
          packet->grid[0] / packet->block[0], packet->block[0], packet->group_bytes);
  // The descriptor's third number is the size of the arguments, hidden ones included.
  for (uint32_t i = 0; i < ((uint32_t *)packet->kernel->bytes)[2] / 8; i++) {
    uint64_t word = packet->arguments[i], *target = place((void *)word);
    print_word(log, word);
    // The launch environment comes first, and its second word is the reduction buffer.
    for (int j = 0; is_device(word) && j < (i ? 1 : 2); j++) print_word(log, target[j]);
  }
  const char *variables[] = {"__omp_rtl_device_environment", "__omp_rtl_device_memory_pool"};
  for (int i = 0; i < 2; i++) {
    Symbol *variable = find(packet->kernel->executable, variables[i]);
    fputs(i ? " heap" : " environment", log);
    for (uint32_t j = 0; variable && j < variable->size / 8; j++) print_word(log, ((uint64_t *)variable->bytes)[j]);
  }
  fputc('\n', log);
  fclose(log);
}

static int add(Work work) {
  pthread_mutex_lock(&lock);
  Work **end = &waiting;
  while (*end) end = &(*end)->next;
  *end = memcpy(malloc(sizeof work), &work, sizeof work);
  return pthread_mutex_unlock(&lock);
}

// Does the first piece of work that waits for nothing.
static void advance(void) {
  pthread_mutex_lock(&lock);
  for (Work **link = &waiting, *work; (work = *link); link = &work->next) {
    bool is_ready = true;
    for (int i = 0; i < 5; i++) is_ready &= !work->after[i] || !work->after[i]->value;
    if (!is_ready) continue;
    *link = work->next;
    if (work->len) memmove(place(work->to), place(work->from), work->len);
    if (work->packet.kernel) note(&work->packet);
    if (work->handler) work->handler(0, work->to);
    if (work->done) work->done->value--;
    free(work);
    break;
  }
  pthread_mutex_unlock(&lock);
}

int hsa_init(void) { return 0; }
int hsa_status_string(int status, const char **text) {
  return *text = status == OUT_OF_RESOURCES ? "HSA_STATUS_ERROR_OUT_OF_RESOURCES" : "HSA_STATUS_ERROR", 0;
}

int hsa_system_get_info(int name, void *value) {
  if (name == 0x202) GIVE(bool, has_xnack());
  if (name == 3) GIVE(uint64_t, 1000000000);
  GIVE(uint16_t, 1);
}

int hsa_iterate_agents(int (*visit)(uint64_t, void *), void *data) {
  for (uint64_t agent = CPU; agent <= LAST_GPU; agent++) visit(agent, data);
  return 0;
}

// Those of an MI210, but for the wavefront, which has 32 lanes from gfx10 on.
int hsa_agent_get_info(uint64_t agent, int name, void *value) {
  switch (name) {
  case 0: GIVE_TEXT("%s", architecture());
  case 2: GIVE(uint32_t, agent != CPU);
  case 6: GIVE(uint32_t, strlen(architecture()) == 7 ? 32 : 64);
  case 7: return memcpy(value, (uint16_t[]){1024, 1024, 1024}, 6), 0;
  case 8: GIVE(uint32_t, 1024);
  case 9: return memset(value, 0xff, 12), 0;
  case 12: GIVE(uint32_t, 4);
  case 14: GIVE(uint32_t, SLOTS);
  case 17: GIVE(uint32_t, agent != CPU);
  case 0xa000: GIVE(uint32_t, 0x740f);
  case 0xa002: GIVE(uint32_t, 104);
  case 0xa009: GIVE_TEXT("Stand-in AMD GPU");
  case 0xa00a: GIVE(uint32_t, 32);
  case 0xa011: GIVE_TEXT("GPU-%016" PRIx64, agent);
  case 0xa016: GIVE(uint64_t, 25000000);
  default: return ERROR;
  }
}

int hsa_agent_iterate_isas(uint64_t agent, int (*visit)(uint64_t, void *), void *data) { return visit(agent, data); }
int hsa_isa_get_info_alt(uint64_t isa, int name, void *value) {
  char text[64];
  uint32_t len = 1 + sprintf(text, "amdgcn-amd-amdhsa--%s:sramecc+:xnack%c", architecture(), has_xnack() ? '+' : '-');
  if (name == 0) GIVE(uint32_t, len);
  GIVE_TEXT("%s", text);
}

int hsa_amd_agent_iterate_memory_pools(uint64_t agent, int (*visit)(uint64_t, void *), void *data) {
  return agent == CPU ? visit(HOST_POOL, data) : visit(DEVICE_POOL, data) ?: visit(GROUP_POOL, data);
}

int hsa_amd_memory_pool_get_info(uint64_t pool, int name, void *value) {
  switch (name) {
  case 0: GIVE(uint32_t, pool == GROUP_POOL ? 3 : 0);
  case 1: GIVE(uint32_t, pool == HOST_POOL ? 3 : 4);
  case 2: GIVE(size_t, pool == GROUP_POOL ? 64 << 10 : CAPACITY);
  case 6: case 7: GIVE(size_t, 4096);
  default: return ERROR;
  }
}

int hsa_amd_agent_memory_pool_get_info(uint64_t agent, uint64_t pool, int name, void *value) { GIVE(uint32_t, 1); }

// Blocks are aligned to no more than 256 bytes, so that a caller that needs more must pad.
int hsa_amd_memory_pool_allocate(uint64_t pool, size_t len, uint32_t flags, void *value) {
  if (len > CAPACITY) return OUT_OF_RESOURCES;
  char *block = (char *)aligned_alloc(4096, (len + 256 + 4095) & ~4095) + 256;
  memset(block, 0xa5, len < 4096 ? len : 4096);
  GIVE(uint64_t, (uint64_t)block | (pool == DEVICE_POOL ? DEVICE_TAG : 0));
}

int hsa_amd_memory_pool_free(void *block) { return free((char *)place(block) - 256), 0; }
int hsa_amd_memory_lock(void *address, size_t len, void *agents, int count, void *value) { GIVE(void *, address); }
int hsa_amd_pointer_info(const void *address, uint32_t *info) { return info[1] = 0; }

int hsa_amd_memory_fill(void *to, uint32_t pattern, size_t count) {
  if ((uint64_t)to % 4) return ERROR;
  while (count--) ((uint32_t *)place(to))[count] = pattern;
  return 0;
}

int hsa_amd_memory_async_copy(void *to, uint64_t to_agent, void *from, uint64_t from_agent, size_t len, uint32_t count,
                              Signal **after, Signal *done) {
  return add((Work){.after = {count ? after[0] : NULL}, .done = done, .to = to, .from = from, .len = len});
}

int hsa_amd_signal_create(int64_t initial, uint32_t count, void *agents, uint64_t attributes, Signal **signal) {
  *signal = calloc(1, sizeof(Signal));
  (*signal)->value = initial;
  return 0;
}

int hsa_amd_signal_async_handler(Signal *signal, int condition, int64_t value, bool (*handler)(int64_t, void *), void *data) {
  return add((Work){.after = {signal}, .handler = handler, .to = data});
}

int64_t hsa_signal_load_scacquire(Signal *signal) { return signal->value; }
void hsa_signal_store_screlease(Signal *signal, int64_t value) { signal->value = value; }
void hsa_signal_subtract_screlease(Signal *signal, int64_t value) { signal->value -= value; }

int64_t hsa_signal_wait_scacquire(Signal *signal) {
  while (signal->value) advance();
  return 0;
}

// The plugin rings a queue's doorbell with this. A barrier holds back the packet after it.
void hsa_signal_store_relaxed(Signal *doorbell, int64_t index) {
  Queue *queue = doorbell->queue;
  Packet *packet = &queue->packets[index % SLOTS];
  if ((packet->header & 0xff) == DISPATCH) {
    add((Work){.after = {queue->barrier}, .done = packet->done, .packet = *packet});
    queue->barrier = NULL;
  } else if (packet->done) {
    add((Work){.after = {packet->after[0], packet->after[1]}, .done = packet->done});
  } else {
    queue->barrier = packet->after[0];
  }
}

int hsa_queue_create(uint64_t agent, uint32_t size, uint32_t type, void *on_error, void *data, uint32_t private_bytes,
                     uint32_t group_bytes, Queue **made) {
  Queue *queue = *made = calloc(1, sizeof(Queue));
  *queue = (Queue){.packets = calloc(SLOTS, sizeof(Packet)), .doorbell = calloc(1, sizeof(Signal)), .size = SLOTS};
  return queue->doorbell->queue = queue, 0;
}

uint64_t hsa_queue_add_write_index_relaxed(Queue *queue, uint64_t count) { return (queue->written += count) - count; }
uint64_t hsa_queue_load_read_index_scacquire(Queue *queue) { return queue->written - 1; }

int hsa_code_object_reader_create_from_memory(void *image, size_t len, void *value) { GIVE(void *, image); }
int hsa_executable_create_alt(int profile, int rounding, char *options, void *value) { GIVE(void *, calloc(1, sizeof(Executable))); }
int hsa_executable_validate(Executable *executable, void *value) { GIVE(uint32_t, 0); }

int hsa_executable_load_agent_code_object(Executable *executable, uint64_t agent, char *image) {
  Elf64_Ehdr *header = (Elf64_Ehdr *)image;
  Elf64_Shdr *sections = (Elf64_Shdr *)(image + header->e_shoff), *end = sections + header->e_shnum;
  size_t extent = 0;
  for (Elf64_Shdr *it = sections; it < end; it++)
    if (it->sh_addr + it->sh_size > extent) extent = it->sh_addr + it->sh_size;
  char *memory = executable->memory = calloc(1, extent);
  for (Elf64_Shdr *it = sections; it < end; it++) {
    if (it->sh_flags & SHF_ALLOC && it->sh_type != SHT_NOBITS) memcpy(memory + it->sh_addr, image + it->sh_offset, it->sh_size);
    if (it->sh_type != SHT_DYNSYM) continue;
    Elf64_Sym *symbols = (Elf64_Sym *)(image + it->sh_offset);
    executable->symbols = calloc(it->sh_size / sizeof *symbols, sizeof(Symbol));
    for (Elf64_Sym *symbol = symbols; symbol < symbols + it->sh_size / sizeof *symbols; symbol++) {
      const char *name = memory + sections[it->sh_link].sh_addr + symbol->st_name;
      if (ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT)
        executable->symbols[executable->count++] = (Symbol){name, memory + symbol->st_value, symbol->st_size, executable};
    }
  }
  return 0;
}

// LLVM 19 loads an image with these.
#define ALIAS(name, of) __typeof__(hsa_##of) hsa_##name __attribute__((alias("hsa_" #of)));
ALIAS(executable_create, executable_create_alt) ALIAS(executable_load_code_object, executable_load_agent_code_object)
int hsa_code_object_deserialize(void *image, size_t len, char *options, void *value) { GIVE(void *, image); }

int hsa_executable_get_symbol_by_name(Executable *executable, const char *name, void *agent, Symbol **symbol) {
  return (*symbol = find(executable, name)) ? 0 : INVALID_SYMBOL_NAME;
}

// A kernel is known by its descriptor, which starts with the sizes of its group memory, its stack and its arguments.
int hsa_executable_symbol_get_info(Symbol *symbol, int name, void *value) {
  uint32_t *descriptor = (uint32_t *)symbol->bytes;
  switch (name) {
  case 0: GIVE(uint32_t, strstr(symbol->name, ".kd") != NULL);
  case 9: GIVE(uint32_t, symbol->size);
  case 11: GIVE(uint32_t, descriptor[2]);
  case 13: GIVE(uint32_t, descriptor[0]);
  case 14: GIVE(uint32_t, descriptor[1]);
  case 15: GIVE(bool, false);
  case 21: GIVE(uint64_t, (uint64_t)symbol->bytes | DEVICE_TAG);
  case 22: GIVE(Symbol *, symbol);
  default: return ERROR;
  }
}

// These have nothing to do here.
#define SUCCEEDS(name) int hsa_##name(void) { return 0; }
SUCCEEDS(shut_down) SUCCEEDS(signal_destroy) SUCCEEDS(queue_destroy) SUCCEEDS(executable_destroy)
SUCCEEDS(executable_freeze) SUCCEEDS(code_object_reader_destroy) SUCCEEDS(amd_agents_allow_access)
SUCCEEDS(code_object_destroy)
SUCCEEDS(amd_memory_unlock) SUCCEEDS(amd_register_system_event_handler) SUCCEEDS(amd_profiling_set_profiler_enabled)

// The plugin insists on finding these, but the tests give it no cause to call them.
#define UNMODELLED(name) void hsa_##name(void) { fputs("stand-in driver: hsa_" #name " is not modelled\n", stderr), _Exit(99); }
UNMODELLED(signal_create) UNMODELLED(memory_copy) UNMODELLED(executable_iterate_symbols)
UNMODELLED(amd_profiling_get_dispatch_time) UNMODELLED(amd_vmem_address_free) UNMODELLED(amd_vmem_address_reserve)
UNMODELLED(amd_vmem_handle_create) UNMODELLED(amd_vmem_handle_release) UNMODELLED(amd_vmem_map)
UNMODELLED(amd_vmem_set_access) UNMODELLED(amd_vmem_unmap)
