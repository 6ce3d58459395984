// A work-stealing pool of threads that run numbered tasks.
#pragma once

#include <stddef.h>

typedef struct ThreadPool ThreadPool;
typedef void Task(const void *job, int index);

int thread_count(const ThreadPool *pool);

// The calling thread's number in its pool. The thread that calls parallel() has 0.
int thread_index(void);

// At least `size` bytes, which last until the next call, or NULL if memory ran out.
void *scratch(ThreadPool *pool, size_t size);

// Runs task(job, 0) to task(job, count - 1), on the caller too, and returns when all are done.
// A thread mostly runs consecutive tasks, so one may prefetch for the next.
void parallel(ThreadPool *pool, Task *task, const void *job, int count);
