// A model has dozens of short runs, one straight after another, so a waiting thread spins before it sleeps. It spins
// only briefly, since the caller who gets the answer needs a core next.
//
// A task goes to whichever thread asks first. So a thread that gets no core holds up only a task that it has begun.
#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "../compiled/vectors.h"

enum { SPIN_NANOSECONDS = 100000, STACK_BYTES = 256 << 10 };

typedef struct {
  Pool *pool;
  pthread_t thread;
  char *memory;
  size_t reserved;
} Thread;

struct Pool {
  // These stay as they are until every task is finished.
  Task *task;
  const void *job;
  int count;
  // LiteRT has its own thread take tiny numbers as zero, and all must round alike.
  fenv_t rounding;

  // Counts of the run's tasks, and of the threads that wait for `changed`.
  atomic_int unclaimed, unfinished, sleepers;
  atomic_bool is_closing;
  pthread_mutex_t lock;
  pthread_cond_t changed;

  int size;
  // The first is the caller's.
  Thread threads[];
};

static bool has_work(Pool *pool) { return pool->unclaimed > 0 || pool->is_closing; }
static bool is_done(Pool *pool) { return pool->unfinished == 0; }

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void wait_until(Pool *pool, bool holds(Pool *)) {
  for (int64_t began = nanoseconds(); nanoseconds() - began < SPIN_NANOSECONDS;) {
    if (holds(pool)) return;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  pthread_mutex_lock(&pool->lock);
  // Before looking again, so that whoever changes things after that look sees a sleeper.
  pool->sleepers++;
  while (!holds(pool)) pthread_cond_wait(&pool->changed, &pool->lock);
  pool->sleepers--;
  pthread_mutex_unlock(&pool->lock);
}

static void wake(Pool *pool) {
  if (!pool->sleepers) return;
  // A sleeper holds the lock from its last look until it waits, so after this it cannot miss the broadcast.
  pthread_mutex_lock(&pool->lock);
  pthread_mutex_unlock(&pool->lock);
  pthread_cond_broadcast(&pool->changed);
}

// False if none is left. Once a task is claimed its run cannot end, so only then may the run's fields be read.
static bool claim(Pool *pool, int *number) {
  for (int left = pool->unclaimed; left > 0;) {
    if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
      *number = pool->count - left;
      return true;
    }
  }
  return false;
}

static void *help(void *argument) {
  Thread *self = argument;
  Pool *pool = self->pool;
  while (!pool->is_closing) {
    wait_until(pool, has_work);
    for (int number; claim(pool, &number);) {
      fesetenv(&pool->rounding);
      pool->task(pool->job, number, self->memory);
      if (--pool->unfinished == 0) wake(pool);
    }
  }
  return NULL;
}

void pool_run(Pool *pool, Task *task, const void *job, int count) {
  pool->task = task;
  pool->job = job;
  pool->count = count;
  fegetenv(&pool->rounding);
  pool->unfinished = count;
  // Last, since a helper may start as soon as this is set.
  pool->unclaimed = count;
  wake(pool);
  for (int number; claim(pool, &number);) {
    task(job, number, pool_memory(pool));
    pool->unfinished--;
  }
  wait_until(pool, is_done);
}

Pool *pool_open(int threads) {
  Pool *pool = calloc(1, sizeof *pool + threads * sizeof(Thread));
  if (!pool) return NULL;
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->changed, NULL);
  // A whole stack would count against the worker's limit on memory.
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, STACK_BYTES);
  for (pool->size = 1; pool->size < threads; pool->size++) {
    Thread *helper = &pool->threads[pool->size];
    helper->pool = pool;
    if (pthread_create(&helper->thread, &small, help, helper)) break;
  }
  pthread_attr_destroy(&small);
  if (pool->size == threads) return pool;
  pool_close(pool);
  return NULL;
}

void pool_close(Pool *pool) {
  pool->is_closing = true;
  wake(pool);
  for (int i = 1; i < pool->size; i++) pthread_join(pool->threads[i].thread, NULL);
  for (int i = 0; i < pool->size; i++) release(pool->threads[i].memory);
  pthread_cond_destroy(&pool->changed);
  pthread_mutex_destroy(&pool->lock);
  free(pool);
}

int pool_threads(const Pool *pool) { return pool->size; }
char *pool_memory(const Pool *pool) { return pool->threads[0].memory; }

static bool reserve(Thread *thread, size_t bytes) {
  if (bytes <= thread->reserved) return true;
  release(thread->memory);
  thread->memory = (char *)allocate(bytes / sizeof(float) + 1);
  thread->reserved = thread->memory ? bytes : 0;
  return thread->memory;
}

bool pool_reserve(Pool *pool, size_t callers_bytes, size_t helpers_bytes) {
  for (int i = 0; i < pool->size; i++) {
    if (!reserve(&pool->threads[i], i == 0 ? callers_bytes : helpers_bytes)) return false;
  }
  return true;
}
