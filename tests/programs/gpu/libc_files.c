// Kernels use files, run a command and call a host function through LLVM's GPU C library, and with 19's they allocate.
// clang: 19
#include "libc.h"

enum { FREAD = 6, FGETS, FOPEN, FCLOSE, MALLOC, FREE, HOST_CALL, FEOF = 14, FERROR, CLEARERR, FSEEK, FTELL, UNGETC = 20 };
enum { REMOVE = 27, RENAME, SYSTEM };
enum { LANES = 8, LEN = 200 };

#ifdef __NVPTX__
#pragma omp begin declare target
INLINE void send_words(Call *call, uint64_t first, uint64_t second, uint64_t third) {
  volatile uint64_t *words = packet(call);
  words[0] = first, words[1] = second, words[2] = third;
  end_turn(call);
}

INLINE uint64_t last_word(Call *call) {
  uint64_t word = *receive(call);
  return end(call), word;
}

INLINE size_t receive_bytes(Call *call, char *bytes) {
  size_t len = 0;
  for (size_t done = 0; any(call, done < len + 8); done += 64) {
    volatile uint64_t *words = receive(call);
    if (done == 0) len = *words;
    for (size_t i = done ? done : 8; i < done + 64 && i < len + 8; i++) bytes[i - 8] = ((volatile char *)words)[i - done];
  }
  return len;
}

__attribute__((noinline)) static uint64_t ask(int number, uint64_t first, uint64_t second, uint64_t third) {
  Call call = begin(number);
  return send_words(&call, first, second, third), last_word(&call);
}

// The text is followed by `other`, or else by `word` if that is not zero.
__attribute__((noinline)) static uint64_t ask_about(int number, const char *text, const char *other, uint64_t word) {
  Call call = begin(number);
  send_bytes(&call, text, length(text) + 1);
  if (other) send_bytes(&call, other, length(other) + 1);
  if (word) send_word(&call, word);
  return last_word(&call);
}

__attribute__((noinline)) static size_t read_into(int number, char *bytes, size_t room, uint64_t file) {
  Call call = begin(number);
  send_words(&call, room, file, 0);
  size_t len = receive_bytes(&call, bytes);
  return number == FREAD ? last_word(&call) : (end(&call), len);
}

// Nothing comes back.
INLINE void release(uint64_t block) {
  Call call = begin(FREE);
  send_word(&call, block), end(&call);
}

// Returns the line of the first check that fails.
static int use_files(const char *path, const char *other, char *bytes) {
#define EXPECT(claim) if (!(claim)) return __LINE__
  uint64_t file = ask_about(FOPEN, path, NULL, 'w' | '+' << 8);
  EXPECT(file && fputs("one\ntwo\n", (FILE *)file) == 8 && ask(FTELL, file, 0, 0) == 8);
  EXPECT(ask(FSEEK, file, -4, SEEK_END) == 0 && ask(UNGETC, '>', file, 0) == '>');
  EXPECT(read_into(FGETS, bytes, LEN, file) == 6 && bytes[0] == '>' && bytes[3] == 'o' && bytes[5] == 0);
  EXPECT(read_into(FGETS, bytes, LEN, file) == 0 && ask(FEOF, file, 0, 0) && !ask(FERROR, file, 0, 0));
  ask(CLEARERR, file, 0, 0);
  EXPECT(!ask(FEOF, file, 0, 0) && ask(FCLOSE, file, 0, 0) == 0);
  EXPECT(ask_about(RENAME, path, other, 0) == 0 && !ask_about(FOPEN, path, NULL, 'r'));
  EXPECT(ask_about(REMOVE, other, NULL, 0) == 0 && (int)ask_about(REMOVE, other, NULL, 0) == -1);
  EXPECT(ask_about(SYSTEM, "exit 3", NULL, 0) == 3 << 8);
#if LIBC == 19
  // Together, these are more than the heap holds.
  for (int round = 0; round < 4; round++) {
    volatile char *first = (char *)ask(MALLOC, 20 << 20, 0, 0), *second = (char *)ask(MALLOC, 1, 0, 0);
    EXPECT(first && second && (uintptr_t)second % 16 == 0 && (second < first || second >= first + (20 << 20)));
    *first = 1, *second = 2;
    release((uint64_t)first), release((uint64_t)second);
  }
#elif defined(CALLOC)
  EXPECT(ask(MALLOC, 2 << 20, 0, 0) == 0);
#endif
  return 0;
}
#pragma omp end declare target
#else
#define use_files(path, other, bytes) ((void)(path), (void)(other), (void)(bytes), -1)
#define read_into(number, bytes, room, file) ((void)(bytes), (void)(file), 0)
#define ask_about(number, text, other, word) ((void)(text), (void)(word), 0)
#endif

static unsigned long long measure(void *text) { return strlen(text); }

int main(void) {
  char path[64], other[64], text[LEN + 1] = {0}, bytes[LANES][LEN] = {0};
  sprintf(path, "file-%d", getpid()), sprintf(other, "other-%d", getpid());
  int failed = -1;
#pragma omp target map(from : failed)
  failed = use_files(path, other, bytes[0]);
  if (failed) return fprintf(stderr, "line %d has failed\n", failed), 1;

  // Each lane's bytes take another number of packets, and the last lane asks for more than there is.
  for (int i = 0; i < LEN; i++) text[i] = 'A' + i % 53;
  uint64_t files[LANES], function = (uint64_t)measure;
  for (int i = 0; i < LANES; i++) files[i] = (uint64_t)fmemopen(text, LEN - 10, "r");
  size_t read[LANES], measured[LANES];
#pragma omp target teams distribute parallel for num_teams(1) map(from : read, measured)
  for (int i = 0; i < LANES; i++) {
    read[i] = read_into(FREAD, bytes[i], 28 * i, files[i]);
    measured[i] = ask_about(HOST_CALL, text + 20 * i, NULL, function);
  }
  for (int i = 0; i < LANES; i++) {
    CHECK(read[i] == (i < LANES - 1 ? 28 * i : LEN - 10) && memcmp(bytes[i], text, read[i]) == 0);
    CHECK(measured[i] == LEN - 20 * i);
  }
}
