// A loop over several threads. Python lends them, so the library needs no OpenMP and loads on any Linux. The caller takes
// parts too, and waits only for parts that have been begun. A helper that has no core therefore holds nobody up.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernel.h"

enum { MOST_THREADS = 1024, PARTS_PER_THREAD = 2, SPINS = 3000 };  // The spins last about 0.1 ms.

// One caller at a time. The first four fields stay as they are for as long as a part is unfinished.
static struct {
  Task *task;
  const void *context;
  int64_t count, parts;
  atomic_int threads, failed, unclaimed, unfinished, asleep[MOST_THREADS];
} loop;

static void relax(void) {
#ifdef __aarch64__
  __asm__ volatile("isb");
#else
  _mm_pause();
#endif
}

// Returns whether there was a part left.
static int do_a_part(void) {
  int left = loop.unclaimed;
  while (left && !atomic_compare_exchange_weak(&loop.unclaimed, &left, left - 1)) continue;
  if (!left) return 0;
  const int64_t part = loop.parts - left;
  if (loop.task(loop.context, loop.count * part / loop.parts, loop.count * (part + 1) / loop.parts)) loop.failed = 1;
  loop.unfinished--;
  return 1;
}

// The life of a helper thread. They are numbered from 1.
void safeserve_help(int64_t number) {
  while (number < MOST_THREADS) {
    for (int spins = 0; spins < SPINS && number < loop.threads; spins = do_a_part() ? 0 : spins + 1) relax();
    loop.asleep[number] = 1;
    while (loop.asleep[number]) syscall(SYS_futex, &loop.asleep[number], FUTEX_WAIT_PRIVATE, 1, NULL);
  }
}

// Beside torch, this is its GOMP_parallel, so that two pools never compete for the cores.
void (*safeserve_openmp)(void (*work)(void *), void *context, unsigned threads, unsigned flags);

static void do_parts(void *unused) {
  while (do_a_part()) continue;
}

int safeserve_parallel(Task *task, const void *context, int64_t count, int64_t threads) {
  if (threads == 1 || count <= 1) return task(context, 0, count);
  loop.task = task, loop.context = context, loop.count = count;
  loop.threads = threads;
  loop.failed = 0;
  loop.unfinished = loop.parts = count < PARTS_PER_THREAD * threads ? count : PARTS_PER_THREAD * threads;
  loop.unclaimed = loop.parts;
  if (safeserve_openmp) {
    safeserve_openmp(do_parts, NULL, threads, 0);
    return loop.failed;
  }
  for (int number = 1; number < threads && number < loop.parts && number < MOST_THREADS; number++)
    if (atomic_exchange(&loop.asleep[number], 0)) syscall(SYS_futex, &loop.asleep[number], FUTEX_WAKE_PRIVATE, 1);
  do_parts(NULL);
  for (int64_t spins = 0; loop.unfinished; spins++) spins < SPINS ? relax() : (void)sched_yield();
  return loop.failed;
}
