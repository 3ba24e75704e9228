/* The threads that run CPU kernels. The caller's thread leads, and the others help. */
#ifndef TG_POOL_H
#define TG_POOL_H

#include "model.h"

typedef struct tg_pool tg_pool;

/* A launch with its addresses filled in. */
typedef struct {
    tg_task *task;
    void *const *buffers;
    int64_t groups;
} tg_job;

/* Starts `threads - 1` helpers. Every thread gets `scratch_bytes` of its own. */
tg_status tg_pool_start(tg_pool **pool, int threads, size_t scratch_bytes);
void tg_pool_stop(tg_pool *pool);

/* Runs the jobs one after another, each on all threads. */
void tg_pool_run(tg_pool *pool, const tg_job *jobs, size_t count);

#endif
