// Lets the ranks on one machine use each other's idle cores. Each says, in memory that all of them
// share, how many cores are its own and until when it needs them.
#pragma once

#include <stdatomic.h>

#include "simd.h"

// A rank keeps its cores between the jobs of a step and between steps. One that dies in a job
// loses them after LONGEST_JOB.
enum { GRACE_NANOSECONDS = 1500000, LONGEST_JOB_NANOSECONDS = 2000000000, LOOK_NANOSECONDS = 50000 };

// sharing.py has the same layout. A row of no cores ends the table.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t busy_until;
    _Atomic int64_t cores;
} Rank;

typedef struct {
    Rank *ranks, *own;  // Both are NULL if the pool has its cores to itself.
    int64_t next_look;
    int cores;  // how many this rank could use when it last looked
    int64_t job_began;
    int64_t job_time, core_time;  // the nanoseconds of recent jobs, and those times their cores
} Neighbours;

// Divides the machine's cores among the busy ranks, in proportion to their own.
static int cores_for_job(Neighbours *n, int64_t now, int most) {
    atomic_store_explicit(&n->own->busy_until, now + LONGEST_JOB_NANOSECONDS, memory_order_relaxed);
    n->job_began = now;
    if (now < n->next_look) return n->cores;
    int all = 0, busy = 0, own = n->own->cores;
    for (const Rank *each = n->ranks; each->cores; each++) {
        all += each->cores;
        busy += each->busy_until > now ? each->cores : 0;
    }
    n->next_look = now + LOOK_NANOSECONDS;
    return n->cores = min(most, max(own, min(all, most) * own / max(busy, own)));
}

static void end_job(Neighbours *n, int64_t now) {
    atomic_store_explicit(&n->own->busy_until, now + GRACE_NANOSECONDS, memory_order_relaxed);
    n->job_time += now - n->job_began;
    n->core_time += (now - n->job_began) * n->cores;
}

// The mean cores of the jobs since the last call, as a multiple of the rank's own.
static double take_core_multiple(Neighbours *n) {
    double multiple = n->job_time ? (double)n->core_time / n->job_time / n->own->cores : 1;
    n->job_time = n->core_time = 0;
    return multiple;
}
