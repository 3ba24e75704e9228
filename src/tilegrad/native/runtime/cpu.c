/* The CPU backend: blocks are ordinary memory, and kernels are linked in as machine code. */
#define _GNU_SOURCE

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "backend.h"
#include "error.h"
#include "pool.h"

#define HUGE_PAGE (2u << 20)

typedef struct {
    const tg_model *model;
    tg_pool *pool;
    /* One entry for each of the model's blocks, places and launches. */
    void **blocks;
    void **addresses;
    tg_job *jobs;
} cpu_device;

static void *address_of(const cpu_device *device, tg_place place) {
    return (unsigned char *)device->blocks[place.block] + place.offset;
}

/* Huge pages, where the system has them, are quicker both to start with and to run in. */
static void *allocate_block(size_t bytes) {
    void *block;
    bool is_large = bytes >= HUGE_PAGE;
    if (posix_memalign(&block, is_large ? HUGE_PAGE : TG_ALIGNMENT, bytes)) return NULL;
    if (is_large) (void)madvise(block, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
    return block;
}

static int default_threads(const tg_model *model) {
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    return cores < model->cores ? cores : model->cores;
}

static tg_status no_memory(const tg_model *model) {
    return tg_fail(TG_NO_MEMORY,
                   "cannot allocate the model's %zu bytes; export it with a smaller batch or a "
                   "memory limit",
                   tg_planned_bytes(model, 1));
}

static tg_status cpu_open(const tg_model *model, void **opened) {
    const char *missing = model->missing_feature ? model->missing_feature() : NULL;
    if (missing)
        return tg_fail(TG_DEVICE_ERROR,
                       "this processor lacks %s, which the kernels use; export for another target",
                       missing);

    cpu_device *device = *opened = calloc(1, sizeof *device);
    if (!device) return no_memory(model);
    device->model = model;
    device->blocks = calloc(model->block_count + 1, sizeof *device->blocks);
    device->addresses = calloc(model->place_count + 1, sizeof *device->addresses);
    device->jobs = calloc(model->launch_count + 1, sizeof *device->jobs);
    if (!device->blocks || !device->addresses || !device->jobs) return no_memory(model);

    for (size_t i = 0; i < model->block_count; i++)
        if (!(device->blocks[i] = allocate_block(model->block_bytes[i]))) return no_memory(model);
    for (size_t i = 0; i < model->place_count; i++)
        device->addresses[i] = address_of(device, model->places[i]);
    for (size_t i = 0; i < model->launch_count; i++) {
        const tg_launch *launch = &model->launches[i];
        device->jobs[i] = (tg_job){model->kernels[launch->kernel].task,
                                   device->addresses + launch->places.first, launch->groups};
    }
    return tg_pool_start(&device->pool, default_threads(model), model->scratch_bytes);
}

static void cpu_close(void *opened) {
    cpu_device *device = opened;
    tg_pool_stop(device->pool);
    for (size_t i = 0; device->blocks && i < device->model->block_count; i++)
        free(device->blocks[i]);
    free(device->blocks);
    free(device->addresses);
    free(device->jobs);
    free(device);
}

static tg_status cpu_map(void *device, tg_place place, size_t bytes, tg_access access,
                         void **memory) {
    (void)bytes, (void)access;
    *memory = address_of(device, place);
    return TG_OK;
}

static tg_status cpu_unmap(void *device, tg_place place, void *memory) {
    (void)device, (void)place, (void)memory;
    return TG_OK;
}

static tg_status cpu_run(void *opened, tg_range launches) {
    cpu_device *device = opened;
    tg_pool_run(device->pool, device->jobs + launches.first, launches.count);
    return TG_OK;
}

/* The old pool stays until the new one has started. */
static tg_status cpu_set_threads(void *opened, int threads) {
    cpu_device *device = opened;
    tg_pool *old = device->pool;
    TG_TRY(tg_pool_start(&device->pool, threads, device->model->scratch_bytes));
    tg_pool_stop(old);
    return TG_OK;
}

const tg_backend tg_cpu_backend = {
    cpu_open, cpu_close, cpu_map, cpu_unmap, cpu_run, cpu_set_threads,
};
