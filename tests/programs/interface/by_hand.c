// Entry points that no current compiler emits, called as their compilers would.
// links: ferry
// clang: 22 22
#include "../check.h"
#include <stdint.h>

enum { TO = 1, FROM = 2, PTR_AND_OBJ = 0x10, PARAM = 0x20, LITERAL = 0x100, DEFAULT = -1 };
#define ARGS int32_t, void **, void **, int64_t *, int64_t *
void __tgt_target_data_begin(int64_t, ARGS), __tgt_target_data_end_nowait(int64_t, ARGS);
void __tgt_target_data_update(int64_t, ARGS), __kmpc_push_target_tripcount(int64_t, uint64_t);
int __tgt_target(int64_t, void *, ARGS), __tgt_target_teams_nowait(int64_t, void *, ARGS, int, int);
void __tgt_target_data_begin_mapper_issue(void *, int64_t, ARGS, void *, void *, void *);
void __tgt_target_data_begin_mapper_wait(), __tgt_register_requires(int64_t), __tgt_init_all_rtls(void);

struct arguments {
  uint32_t version, count;
  void **bases, **begins;
  int64_t *sizes, *types;
  void *names, *mappers;
  uint64_t trips, flags;
  uint32_t teams[3], threads[3], memory;
};
int launch(void *, int64_t, int, int, void *, struct arguments *) __asm__("__tgt_target_kernel");

struct entry {
  uint64_t zero;
  uint16_t version, kind;
  uint32_t flags;
  void *address;
  const char *name;
  uint64_t size, data;
  void *auxiliary;
};
struct image { const void *begin, *end; struct entry *first, *last; };
struct descriptor { int32_t count; struct image *images; struct entry *first, *last; };
void __tgt_register_lib(struct descriptor *);
extern struct entry __start_llvm_offload_entries[], __stop_llvm_offload_entries[];

// The program's only kernel. Its arguments are a launch environment, which it ignores, and `x`.
void increment(long *x) {
#pragma omp target map(tofrom : x[0:1])
  x[0]++;
}
#define KERNEL __start_llvm_offload_entries[0].address

static long x;
static void *items[] = {NULL, &x, NULL};
static int64_t sizes[] = {8, sizeof x, 0}, types[] = {PARAM | LITERAL, PARAM | TO | FROM, PARAM | LITERAL};
static int64_t to[] = {TO}, from[] = {FROM};

// run: oldest_calls
RUN(oldest_calls) {
  __tgt_register_requires(1), __tgt_init_all_rtls();
  __tgt_target_data_begin(DEFAULT, 1, items + 1, items + 1, sizes + 1, to);
  CHECK(!__tgt_target(DEFAULT, KERNEL, 2, items, items, sizes, types) && x == 0);
  __tgt_target_data_update(DEFAULT, 1, items + 1, items + 1, sizes + 1, from);
  __kmpc_push_target_tripcount(DEFAULT, 100);
  CHECK(x == 1 && !__tgt_target_teams_nowait(DEFAULT, KERNEL, 2, items, items, sizes, types, 0, 0));
  __tgt_target_data_end_nowait(DEFAULT, 1, items + 1, items + 1, sizes + 1, from);
  CHECK(x == 2 && !PRESENT(&x));
}

// Versions 1 and 4 put no launch environment in front, so the literal stands in for it. Version 4 has one behind.
// run: argument_versions
RUN(argument_versions) {
  for (int version = 1; version <= 4; version++) {
    int skip = version == 2 || version == 3;
    struct arguments block = {version, 2 - skip + (version == 4), items + skip, items + skip, sizes + skip, types + skip};
    CHECK(!launch(NULL, DEFAULT, -1, 0, KERNEL, &block) && x == version);
  }
}

// Whatever touches the data between the issue and the wait sees all of it.
// run: split_transfers
RUN(split_transfers) {
  enum { COUNT = 4 << 20 };
  long *data = calloc(COUNT, sizeof *data), *last = data + COUNT - 1, copy;
  void *begins[] = {data}, *handle[2] = {&x, &x};
  int64_t size = COUNT * sizeof *data;
  for (int round = 1; round <= 4; round++) {
    *last = round;
    __tgt_target_data_begin_mapper_issue(NULL, 0, 1, begins, begins, &size, to, NULL, NULL, handle);
    if (round == 1) increment(last);
    if (round == 2) {
#pragma omp target update from(last[0:1])
    }
    omp_target_memcpy(&copy, omp_get_mapped_ptr(last, 0), sizeof copy, 0, 0, omp_get_initial_device(), 0);
    CHECK(copy == round + (round == 1) && *last == round);
    if (round % 2) __tgt_target_data_begin_mapper_wait(0L, handle);
    else __tgt_target_data_begin_mapper_wait(NULL, 0L, handle);
#pragma omp target exit data map(release : data[0:COUNT])
    CHECK(handle[1] == &x && !PRESENT(data));
  }
  free(data);
}

static void register_image(const void *bytes, size_t size, struct entry *entry) {
  struct image image = {bytes, (const char *)bytes + size, entry, entry + 1};
  __tgt_register_lib(&(struct descriptor){1, &image, entry, entry + 1});
}

// run: newer_arguments
// exit: 134
// says: "kernel argument version 6" "newer ferry"
RUN(newer_arguments) { launch(NULL, DEFAULT, -1, 0, KERNEL, &(struct arguments){6}); }

// run: newer_entries
// exit: 134
// says: "offload entry version 2" "newer ferry"
RUN(newer_entries) { register_image("code", 4, &(struct entry){0, 2, 1, 0, &x, "kernel"}); }

// run: newer_container
// exit: 134
// says: "image container version 9" "newer ferry"
RUN(newer_container) { register_image("\x10\xff\x10\xad\x09\0\0\0", 8, &(struct entry){0, 1, 1, 0, &x, "kernel"}); }

// A library for some other device does not disturb the rest, until one of its regions is launched.
// run: foreign_image
// exit: 134
// says: "incremented" "no code for foreign_kernel" "bitcode"
RUN(foreign_image) {
  register_image("BC\xc0\xde", 4, &(struct entry){0, 1, 1, 0, sizes, "foreign_kernel"});
  increment(&x);
  fputs("incremented\n", stderr);
  __tgt_target(DEFAULT, sizes, 0, NULL, NULL, NULL, NULL);
}

// Flang's mappers for recursive types call themselves like this.
struct node { struct node *next; };
void __tgt_push_mapper_component(void *, void *, void *, int64_t, int64_t, void *);
void enter_with_mapper(void *, int64_t, ARGS, void *, void *) __asm__("__tgt_target_data_begin_mapper");

__attribute__((disable_tail_calls)) static void map_list(void *handle, void *base, struct node *node, int64_t size) {
  __tgt_push_mapper_component(handle, base, node, size, base == node ? TO : TO | PTR_AND_OBJ, NULL);
  if (node->next) map_list(handle, &node->next, node->next, size);
}

// run: cyclic_mapper
// exit: 134
// says: "long list mapped" "mappers of ring" "cycle"
RUN(cyclic_mapper) {
  static struct node nodes[20000];
  void *first[] = {nodes}, *names[] = {";ring;by_hand.c;1;1;;"}, *mappers[] = {map_list};
  for (int i = 1; i < 20000; i++) nodes[i - 1].next = &nodes[i];
  enter_with_mapper(NULL, 0, 1, first, first, sizes, to, names, mappers);
  CHECK(PRESENT(&nodes[19999]));
  fputs("long list mapped\n", stderr);
  nodes[19999].next = nodes;
  enter_with_mapper(NULL, 0, 1, first, first, sizes, to, names, mappers);
}

// run: conflicting_requirements
// exit: 134
// says: "unified_shared_memory" "every file"
RUN(conflicting_requirements) { __tgt_register_requires(1), __tgt_register_requires(8); }

RUN_MAIN
