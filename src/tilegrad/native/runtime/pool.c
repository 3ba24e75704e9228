/* A job has a ticket for each group. Their numbers only ever grow, and whoever claims a ticket
 * runs one group. The leader publishes a job by raising the limit, and moves on when all of its
 * tickets are done, so it never waits for a helper that has claimed nothing.
 *
 * The groups are cut into equal ranges, and a thread takes from its own range while that lasts. So
 * it gets the same rows in one job after another, and finds them in its own cache.
 *
 * Helpers spin during a run and for a moment after it, in case another follows. Then they sleep.
 */
#define _POSIX_C_SOURCE 200809L

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "processor.h"

#define CACHE_LINE 64
#define MOST_RANGES 16
#define STACK_BYTES (1 << 20)
#define SPINS 200     /* Idle turns before a thread offers its core to others. */
#define PATIENCE 3000 /* Idle turns, about a millisecond, before a helper sleeps. */

#define OWN_LINE __attribute__((aligned(CACHE_LINE)))

typedef struct {
    tg_pool *pool;
    void *scratch;
    pthread_t thread;
} worker;

struct tg_pool {
    OWN_LINE int64_t next_ticket;
    OWN_LINE int64_t tickets_done;

    /* Only the leader writes these. */
    OWN_LINE int64_t limit;
    int64_t range_count;
    const tg_job *job;

    struct {
        OWN_LINE int64_t taken;
    } ranges[MOST_RANGES];

    /* The flags are set under the lock, so that no helper sleeps through them. */
    OWN_LINE bool is_running;
    bool is_stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;

    /* The leader is worker 0, and has no thread of ours. */
    int started;
    worker workers[];
};

static void idle(int turns) {
    if (turns < SPINS)
        tg_relax();
    else
        sched_yield();
}

/* Finds a group for the holder of a ticket. There is one, since there are as many as tickets. */
static int64_t take(tg_pool *pool, int64_t home) {
    const int64_t count = pool->range_count, groups = pool->job->groups;
    for (int64_t range = home % count;; range = (range + 1) % count) {
        int64_t taken = __atomic_fetch_add(&pool->ranges[range].taken, 1, __ATOMIC_RELAXED);
        int64_t group = groups * range / count + taken;
        if (group < groups * (range + 1) / count) return group;
    }
}

/* Runs groups until none is left to claim. Returns whether it ran any. */
static bool work(const worker *self) {
    tg_pool *pool = self->pool;
    bool any = false;
    for (;;) {
        int64_t ticket = __atomic_load_n(&pool->next_ticket, __ATOMIC_RELAXED);
        if (ticket >= __atomic_load_n(&pool->limit, __ATOMIC_ACQUIRE)) return any;
        if (__atomic_compare_exchange_n(&pool->next_ticket, &ticket, ticket + 1, false,
                                        __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
            pool->job->task(pool->job->buffers, take(pool, self - pool->workers), self->scratch);
            __atomic_fetch_add(&pool->tickets_done, 1, __ATOMIC_RELEASE);
            any = true;
        }
    }
}

/* Returns at once during a run. False means that the pool is stopping. */
static bool await_run(tg_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_stopping && !__atomic_load_n(&pool->is_running, __ATOMIC_RELAXED))
        pthread_cond_wait(&pool->wake, &pool->lock);
    bool goes_on = !pool->is_stopping;
    pthread_mutex_unlock(&pool->lock);
    return goes_on;
}

static void *help(void *argument) {
    worker *self = argument;
    tg_flush_denormals();
    while (await_run(self->pool)) {
        for (int turns = 0; turns < PATIENCE; turns++) {
            if (work(self)) turns = 0;
            idle(turns);
        }
    }
    return NULL;
}

static void announce(tg_pool *pool, bool *flag) {
    pthread_mutex_lock(&pool->lock);
    __atomic_store_n(flag, true, __ATOMIC_RELAXED);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void share(tg_pool *pool, const tg_job *job) {
    if (!__atomic_load_n(&pool->is_running, __ATOMIC_RELAXED)) announce(pool, &pool->is_running);
    pool->job = job;
    pool->range_count = pool->started < MOST_RANGES ? pool->started : MOST_RANGES;
    for (int64_t range = 0; range < pool->range_count; range++)
        __atomic_store_n(&pool->ranges[range].taken, 0, __ATOMIC_RELAXED);
    int64_t limit = __atomic_load_n(&pool->limit, __ATOMIC_RELAXED) + job->groups;
    __atomic_store_n(&pool->limit, limit, __ATOMIC_RELEASE);

    work(&pool->workers[0]);
    for (int turns = 0; __atomic_load_n(&pool->tickets_done, __ATOMIC_ACQUIRE) != limit;) {
        idle(turns);
        if (turns < SPINS) turns++;
    }
}

void tg_pool_run(tg_pool *pool, const tg_job *jobs, size_t count) {
    tg_float_mode callers_mode = tg_flush_denormals();
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].groups == 1)
            jobs[i].task(jobs[i].buffers, 0, pool->workers[0].scratch);
        else
            share(pool, &jobs[i]);
    }
    __atomic_store_n(&pool->is_running, false, __ATOMIC_RELAXED);
    tg_set_float_mode(callers_mode);
}

static bool start_thread(worker *helper) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&helper->thread, &attributes, help, helper);
    pthread_attr_destroy(&attributes);
    return !error;
}

static bool add_worker(tg_pool *pool, size_t scratch_bytes) {
    worker *added = &pool->workers[pool->started];
    added->pool = pool;
    if (posix_memalign(&added->scratch, CACHE_LINE, scratch_bytes + CACHE_LINE)) return false;
    if (pool->started > 0 && !start_thread(added)) {
        free(added->scratch);
        return false;
    }
    pool->started++;
    return true;
}

static tg_pool *new_pool(int threads) {
    void *memory;
    size_t bytes = sizeof(tg_pool) + (size_t)threads * sizeof(worker);
    if (posix_memalign(&memory, CACHE_LINE, bytes)) return NULL;
    tg_pool *pool = memset(memory, 0, bytes);
    pool->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    return pool;
}

tg_status tg_pool_start(tg_pool **started, int threads, size_t scratch_bytes) {
    tg_pool *pool = new_pool(threads);
    while (pool && pool->started < threads) {
        if (!add_worker(pool, scratch_bytes)) {
            tg_pool_stop(pool);
            pool = NULL;
        }
    }
    if (!pool) return tg_fail(TG_NO_MEMORY, "there is no memory for %d threads", threads);
    *started = pool;
    return TG_OK;
}

void tg_pool_stop(tg_pool *pool) {
    if (!pool) return;
    announce(pool, &pool->is_stopping);
    for (int i = 0; i < pool->started; i++) {
        if (i > 0) pthread_join(pool->workers[i].thread, NULL);
        free(pool->workers[i].scratch);
    }
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
