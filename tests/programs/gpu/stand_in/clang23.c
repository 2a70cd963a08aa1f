// clang 23's launch environment. Debian has no device runtime for it, so the program brings one for teams of one thread.
#include "../gpu.h"

#pragma omp begin declare target
#ifdef __NVPTX__
typedef struct {
  char *reduction_buffer, *fallback_memory;
  unsigned finished_teams, dynamic_bytes;
  unsigned char fallback;
} Environment;
typedef void (*Transfer)(void *buffer, int slot, void *list);

static Environment *environment;
#define TEAM __nvvm_read_ptx_sreg_ctaid_x()
#define TEAMS __nvvm_read_ptx_sreg_nctaid_x()
#define RUNTIME __attribute__((used))

RUNTIME int __kmpc_target_init(void *kernel, Environment *launch) { return environment = launch, -1; }
RUNTIME void __kmpc_target_deinit(void) {}
RUNTIME int __kmpc_global_thread_num(void *place) { return 0; }
RUNTIME int __kmpc_get_hardware_thread_id_in_block(void) { return 0; }
RUNTIME int __kmpc_get_warp_size(void) { return 32; }
RUNTIME long __kmpc_shuffle_int64(long value, short delta, short width) { return value; }
RUNTIME void __kmpc_barrier(void *place, int thread) {}
RUNTIME void *__kmpc_alloc_shared(size_t bytes) {
  static long arena[4096];
  static unsigned used;
  return arena + __atomic_fetch_add(&used, 1, __ATOMIC_RELAXED) % 1024 * 4;
}
RUNTIME void __kmpc_free_shared(void *block, size_t bytes) {}

// Each team writes the slot of its number, and the last to do so adds them up.
RUNTIME int __kmpc_gpu_xteam_reduce_nowait(void *place, void *list, void *shuffle, void *between_warps, Transfer store,
                                           Transfer load, Transfer combine) {
  store(environment->reduction_buffer, TEAM, list);
  if (__nvvm_atom_inc_gen_ui(&environment->finished_teams, TEAMS - 1) != TEAMS - 1) return 0;
  load(environment->reduction_buffer, 0, list);
  for (int team = 1; team < TEAMS; team++) combine(environment->reduction_buffer, team, list);
  return 1;
}

static long share(void) { return TEAM + 1; }

// Writes the team's last byte of fallback memory, if it has that, and says what it was given.
static long dynamic_memory(void) {
  if (environment->fallback == 2) environment->fallback_memory[(TEAM + 1L) * environment->dynamic_bytes - 1] = 1;
  return 10L * environment->dynamic_bytes + environment->fallback;
}
#else
static long share(void) { return 0; }
static long dynamic_memory(void) { return -1; }
#endif
#pragma omp end declare target

int main(void) {
  for (int teams = 3; teams < 1000; teams *= 4)
    for (int round = 0; round < 2; round++) {
      long sum = 0;
#pragma omp target teams num_teams(teams) thread_limit(1) reduction(+ : sum)
      sum += share();
      CHECK(sum == teams * (teams + 1) / 2);
    }

  long given[3];
#pragma omp target teams num_teams(4) thread_limit(1) dyn_groupprivate(fallback(abort) : 1000) map(from : given[0])
  given[0] = dynamic_memory();
#pragma omp target teams num_teams(4) thread_limit(1) dyn_groupprivate(fallback(null) : 100000) map(from : given[1])
  given[1] = dynamic_memory();
#pragma omp target teams num_teams(4) thread_limit(1) dyn_groupprivate(fallback(default_mem) : 100000) map(from : given[2])
  given[2] = dynamic_memory();
  CHECK(given[0] == 10000 && given[1] == 1 && given[2] == 1000002);
  CHECK(omp_get_gprivate_limit(0, omp_access_cgroup) == 48 << 10);

  int is_bare = 0;
#pragma omp target teams ompx_bare num_teams(1) thread_limit(1) ompx_dyn_cgroup_mem(256) map(is_bare)
  is_bare = ON_GPU;
  CHECK(is_bare);

  // A GPU's image does not say which compiler has made it, and these offsets depend on that.
  char board[5][8] = {0};
#pragma omp target data map(to : board)
  {
    memset(board, 1, sizeof board);
#pragma omp target update from(board[2 : 2][1 : 3 : 2])
  }
  for (int i = 0; i < 40; i++) CHECK(board[i / 8][i % 8] == !(i / 16 == 1 && i % 2 && i % 8 < 6));
  fputs("right, on the GPU\n", stderr);
}
