// Sends a kernel's stdio, assert, abort and exit to the host as LLVM's GPU C library does, which no distribution packages.
// LIBC is the version of LLVM whose client this stands for.
#include <assert.h>
#include <stdarg.h>

#include "gpu.h"

#ifndef LIBC
#define LIBC __clang_major__
#endif

enum { RPC_EXIT = 1, RPC_WRITE = 2, RPC_PUTS = 5, RPC_ABORT = 13, RPC_FFLUSH = 19, RPC_PRINTF = 21, RPC_UNKNOWN = 99 };

// Or the host would pass its own to each kernel that names them.
#pragma omp declare target(stdout, stderr)

#pragma omp begin declare target
typedef struct {
  unsigned port_count;
#if LIBC >= 23
  uint64_t *doorbell;
#endif
  volatile unsigned *host_flags, *gpu_flags;
  volatile struct Header {
    uint64_t lanes;
    uint16_t number, library;
  } *headers;
  volatile uint64_t (*packets)[32][8];
  unsigned locks[LIBC >= 23 ? 512 : 128];
} Client;

#if LIBC == 19
Client client __asm__("_ZN19__llvm_libc_19_1_7_3rpc6clientE");
#elif LIBC == 18
Client client __asm__("_ZN19__llvm_libc_18_1_8_3rpc6clientE");
#else
Client client __asm__("__llvm_rpc_client");
#endif

#if LIBC <= 19
Client *__llvm_libc_rpc_client = &client;
#endif

#ifdef __NVPTX__
// The lanes that call together, and their port.
typedef struct {
  unsigned lanes, port, flag, has_received;
} Call;

// A local variable whose address is passed on would be moved to shared memory.
#define INLINE static inline __attribute__((always_inline))

INLINE unsigned lane(void) { return __nvvm_read_ptx_sreg_laneid(); }
INLINE int leads(Call *call) { return lane() == __builtin_ctz(call->lanes); }
INLINE int any(Call *call, int vote) { return __nvvm_vote_ballot_sync(call->lanes, vote) != 0; }

INLINE int claim(unsigned port) {
  unsigned bit = 1u << port % 32;
  if (__atomic_fetch_or(&client.locks[port / 32], bit, __ATOMIC_RELAXED) & bit) return 0;
  __nvvm_membar_sys();
  if (client.host_flags[port] == client.gpu_flags[port]) return 1;
  __atomic_fetch_and(&client.locks[port / 32], ~bit, __ATOMIC_RELAXED);
  return 0;
}

INLINE Call begin(int number) {
  Call call = {0};
  __asm__ volatile("activemask.b32 %0;" : "=r"(call.lanes));
  if (leads(&call)) {
    while (!claim(call.port)) call.port = (call.port + 1) % client.port_count;
#if LIBC >= 23
    if (*client.doorbell) __builtin_trap();
#endif
    client.headers[call.port].lanes = call.lanes;
    client.headers[call.port].number = number;
    if (LIBC > 19) client.headers[call.port].library = 'c' << 8;
  }
  call.port = __nvvm_shfl_sync_idx_i32(call.lanes, call.port, __builtin_ctz(call.lanes), 31);
  call.flag = client.gpu_flags[call.port];
  return call;
}

INLINE void end(Call *call) {
  __nvvm_bar_warp_sync(call->lanes);
  __nvvm_membar_sys();
  if (leads(call)) __atomic_fetch_and(&client.locks[call->port / 32], ~(1u << call->port % 32), __ATOMIC_RELAXED);
}

// Waits for the warp's turn.
INLINE volatile uint64_t *packet(Call *call) {
  while (leads(call) && client.host_flags[call->port] != call->flag) nap(64);
  __nvvm_bar_warp_sync(call->lanes);
  __nvvm_membar_sys();
  return client.packets[call->port][lane()];
}

INLINE void end_turn(Call *call) {
  __nvvm_membar_sys();
  __nvvm_bar_warp_sync(call->lanes);
  call->flag ^= 1, call->has_received = 0;
  if (leads(call)) client.gpu_flags[call->port] = call->flag;
}

INLINE void send_word(Call *call, uint64_t word) { *packet(call) = word, end_turn(call); }

INLINE volatile uint64_t *receive(Call *call) {
  if (call->has_received) end_turn(call);
  call->has_received = 1;
  return packet(call);
}

INLINE void send_bytes(Call *call, const char *bytes, size_t len) {
  for (size_t done = 0; any(call, done < len + 8); done += 64) {
    volatile char *room = (volatile char *)packet(call);
    for (size_t i = done; i < done + 64 && i < len + 8; i++) room[i - done] = i < 8 ? len >> 8 * i : bytes[i - 8];
    end_turn(call);
  }
}

INLINE size_t length(const volatile char *text) {
  size_t len = 0;
  while (text[len]) len++;
  return len;
}

#undef stdout
#undef stderr
#define stdout ((FILE *)2)
#define stderr ((FILE *)3)

// Each stream has an opcode of its own, after that for standard output.
INLINE Call begin_on(FILE *stream, int number) {
  if (stream == stdout || stream == stderr) return begin(number + (stream == stderr));
  Call call = begin(number + 2);
  send_word(&call, (uint64_t)stream);
  return call;
}

INLINE int result(Call *call) {
  int word = *receive(call);
  return end(call), word;
}

__attribute__((noinline)) static int gpu_fputs(const char *text, FILE *stream) {
  Call call = begin_on(stream, RPC_WRITE);
  return send_bytes(&call, text, length(text)), result(&call);
}

INLINE int gpu_puts(const char *text) {
  Call call = begin(RPC_PUTS);
  return send_bytes(&call, text, length(text)), result(&call);
}

INLINE int gpu_request(int number, uint64_t word) {
  Call call = begin(number);
  return send_word(&call, word), result(&call);
}

__attribute__((noinline)) static int gpu_fprintf(FILE *stream, const char *format, ...) {
  va_list arguments;
#pragma omp allocate(arguments) allocator(omp_thread_mem_alloc)
  va_start(arguments, format);
  Call call = begin_on(stream, RPC_PRINTF);
  send_bytes(&call, format, length(format) + 1);
  send_bytes(&call, *(char **)&arguments, *receive(&call));
  for (;;) {
    volatile uint64_t *answer = receive(&call);
    int count = answer[0];
    const char *wanted = (const char *)answer[1];
    if (!any(&call, wanted != NULL)) return end(&call), count;
    send_bytes(&call, wanted, wanted ? length(wanted) + 1 : 0);
  }
}

// The kernel does not wait for the host to act.
INLINE void gpu_leave(int number, int status) {
  Call call = begin(number);
  send_word(&call, 0), receive(&call), send_word(&call, status), end(&call);
  __asm__ volatile("exit;");
}

#define printf(...) gpu_fprintf(stdout, __VA_ARGS__)
#define fprintf gpu_fprintf
#define fputs gpu_fputs
#define puts gpu_puts
#define fflush(stream) gpu_request(RPC_FFLUSH, (uint64_t)(stream))
#define ask_for_the_unknown() gpu_request(RPC_UNKNOWN, 0)
#define abort() gpu_leave(RPC_ABORT, 0)
#define exit(status) gpu_leave(RPC_EXIT, status)
#undef assert
#define assert(claim) ((claim) ? (void)0 : (fputs("Assertion failed: " #claim "\n", stderr), abort()))
#else
#define ask_for_the_unknown()
#endif
#pragma omp end declare target
