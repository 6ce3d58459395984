// Each thread starts on its own share of a job, then steals from the far end of the others' shares.
// A job ends when its tasks are done, without waiting for every thread to wake, so a thread that
// has lost its core delays only the task that it is running.
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "simd.h"

// Spinning covers the gaps inside a step, and yielding those between steps: a core that has gone
// idle is slow to wake, above all in a virtual machine.
enum { SPIN_NANOSECONDS = 60000, YIELD_NANOSECONDS = 2000000 };

// A number that threads wait on: spinning, then yielding, then asleep.
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t share;  // unclaimed tasks, as end << 32 | next
    ThreadPool *pool;
    pthread_t id;
} Thread;

struct ThreadPool {
    Signal started, finished;  // both count jobs
    // These two change only between jobs, so a thread may read them while it holds a task.
    Task *task;
    const void *job;
    atomic_int unfinished;
    atomic_bool closing;
    int size;
    Thread threads[];  // the first is whoever calls parallel()
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void await_change(Signal *signal, unsigned seen) {
    for (int64_t began = nanoseconds(), waited; (waited = nanoseconds() - began) < YIELD_NANOSECONDS;) {
        if (signal->value != seen) return;
        if (waited > SPIN_NANOSECONDS) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void advance(Signal *signal) {
    signal->value++;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);  // Once the lock is held, every counted sleeper is waiting.
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

static int claim(Thread *from, bool own) {
    for (uint64_t share = from->share;;) {
        uint32_t next = (uint32_t)share, end = share >> 32;
        if (next == end) return -1;
        uint64_t rest = own ? share + 1 : share - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&from->share, &share, rest)) return own ? next : end - 1;
    }
}

static void work(Thread *self) {
    ThreadPool *pool = self->pool;
    int done = 0;
    for (int i = 0; i < pool->size; i++) {
        Thread *from = &pool->threads[(self - pool->threads + i) % pool->size];
        for (int index; (index = claim(from, i == 0)) >= 0; done++) pool->task(pool->job, index);
    }
    if (done && (pool->unfinished -= done) == 0) advance(&pool->finished);
}

static void *serve(void *thread) {
    ThreadPool *pool = ((Thread *)thread)->pool;
    for (;;) {
        unsigned seen = pool->started.value;
        if (pool->closing) return NULL;
        work(thread);
        await_change(&pool->started, seen);
    }
}

int thread_count(const ThreadPool *pool) { return pool->size; }

void parallel(ThreadPool *pool, Task *task, const void *job, int count) {
    if (count <= 1 || pool->size == 1) {
        for (int index = 0; index < count; index++) task(job, index);
        return;
    }
    unsigned seen = pool->finished.value;
    pool->task = task;
    pool->job = job;
    pool->unfinished = count;
    for (uint64_t i = 0, size = pool->size; i < size; i++)
        pool->threads[i].share = count * (i + 1) / size << 32 | count * i / size;
    advance(&pool->started);
    work(pool->threads);
    await_change(&pool->finished, seen);
}

// If the system grants fewer threads, the pool runs with fewer.
EXPORT ThreadPool *thread_pool_open(int size) {
    ThreadPool *pool = aligned_alloc(CACHE_LINE, sizeof(ThreadPool) + size * sizeof(Thread));
    if (!pool) return NULL;
    *pool = (ThreadPool){
        .started = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .finished = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .size = size,
    };
    for (int i = 0; i < size; i++) pool->threads[i] = (Thread){.pool = pool};
    for (Thread *t = pool->threads + 1; t < pool->threads + size; t++)
        if (pthread_create(&t->id, NULL, serve, t)) t->pool = NULL;
    return pool;
}

EXPORT void thread_pool_close(ThreadPool *pool) {
    pool->closing = true;
    advance(&pool->started);
    for (Thread *t = pool->threads + 1; t < pool->threads + pool->size; t++)
        if (t->pool) pthread_join(t->id, NULL);
    free(pool);
}
