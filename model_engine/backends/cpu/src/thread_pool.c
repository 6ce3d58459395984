// Each thread starts on its own share of a job, then steals from the far end of the others' shares.
// A job ends when its tasks are done, without waiting for every thread to wake, so a thread that
// has lost its core delays only the task that it is running.
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "idle_cores.h"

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
    Signal widened;            // The threads past `width` sleep on this.
    atomic_int width;          // the threads that may run now
    // These two change only between jobs, so a thread may read them while it holds a task.
    Task *task;
    const void *job;
    atomic_int unfinished;
    atomic_bool closing;
    Neighbours neighbours;
    void *scratch;
    size_t scratch_size;
    int size;
    Thread threads[];  // the first is whoever calls parallel()
};

static _Thread_local int own_index;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void sleep_until_change(Signal *signal, unsigned seen) {
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void await_change(Signal *signal, unsigned seen) {
    for (int64_t began = nanoseconds(), waited; (waited = nanoseconds() - began) < YIELD_NANOSECONDS;) {
        if (signal->value != seen) return;
        if (waited > SPIN_NANOSECONDS) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    sleep_until_change(signal, seen);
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
    for (int i = 0, width = pool->width; i < width; i++) {
        Thread *from = &pool->threads[(self - pool->threads + i) % width];
        for (int index; (index = claim(from, i == 0)) >= 0; done++) pool->task(pool->job, index);
    }
    if (done && (pool->unfinished -= done) == 0) advance(&pool->finished);
}

static void *serve(void *thread) {
    ThreadPool *pool = ((Thread *)thread)->pool;
    own_index = (Thread *)thread - pool->threads;
    for (;;) {
        unsigned started = pool->started.value, widened = pool->widened.value;
        if (pool->closing) return NULL;
        if (own_index >= pool->width) {
            sleep_until_change(&pool->widened, widened);
        } else {
            work(thread);
            await_change(&pool->started, started);
        }
    }
}

int thread_count(const ThreadPool *pool) { return pool->size; }
int thread_index(void) { return own_index; }

void *scratch(ThreadPool *pool, size_t size) {
    if (size > pool->scratch_size) {
        free(pool->scratch);
        size = (size + size / 4) / CACHE_LINE * CACHE_LINE + CACHE_LINE;
        pool->scratch = aligned_alloc(CACHE_LINE, size);
        pool->scratch_size = pool->scratch ? size : 0;
    }
    return pool->scratch;
}

static void set_width(ThreadPool *pool, int width) {
    int before = pool->width;
    if (width != before) pool->width = width;
    if (width > before) advance(&pool->widened);
    if (width < before) advance(&pool->started);  // The threads that must now sleep are spinning.
}

static void share_out(ThreadPool *pool, Task *task, const void *job, int count) {
    unsigned seen = pool->finished.value;
    pool->task = task;
    pool->job = job;
    pool->unfinished = count;
    for (uint64_t i = 0, width = pool->width; i < width; i++)
        pool->threads[i].share = count * (i + 1) / width << 32 | count * i / width;
    advance(&pool->started);
    work(pool->threads);
    await_change(&pool->finished, seen);
}

void parallel(ThreadPool *pool, Task *task, const void *job, int count) {
    bool lends = pool->neighbours.own && count > 1;
    if (lends) set_width(pool, cores_for_job(&pool->neighbours, nanoseconds(), pool->size));
    if (count > 1 && pool->width > 1) share_out(pool, task, job, count);
    else for (int index = 0; index < count; index++) task(job, index);
    if (lends) end_job(&pool->neighbours, nanoseconds());
}

// If the system grants fewer threads, the pool runs with fewer.
EXPORT ThreadPool *thread_pool_open(int size) {
    ThreadPool *pool = aligned_alloc(CACHE_LINE, sizeof(ThreadPool) + size * sizeof(Thread));
    if (!pool) return NULL;
    *pool = (ThreadPool){
        .started = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .finished = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .widened = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
        .width = size,
        .size = size,
    };
    for (int i = 0; i < size; i++) pool->threads[i] = (Thread){.pool = pool};
    for (Thread *t = pool->threads + 1; t < pool->threads + size; t++)
        if (pthread_create(&t->id, NULL, serve, t)) t->pool = NULL;
    return pool;
}

// From now on the pool runs only on this rank's cores, and on those that its neighbours leave idle.
EXPORT void thread_pool_join_neighbours(ThreadPool *pool, Rank *ranks, int own) {
    pool->neighbours = (Neighbours){ranks, ranks + own};
}

EXPORT double thread_pool_take_core_multiple(ThreadPool *pool) {
    return take_core_multiple(&pool->neighbours);
}

EXPORT void thread_pool_close(ThreadPool *pool) {
    pool->closing = true;
    advance(&pool->started);
    advance(&pool->widened);
    for (Thread *t = pool->threads + 1; t < pool->threads + pool->size; t++)
        if (t->pool) pthread_join(t->id, NULL);
    free(pool->scratch);
    free(pool);
}
