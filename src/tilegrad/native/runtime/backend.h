/* What a session asks of the device that holds its memory and runs its kernels. */
#ifndef TG_BACKEND_H
#define TG_BACKEND_H

#include "model.h"

typedef enum { TG_READ, TG_WRITE } tg_access;

typedef struct tg_backend {
    /* Allocates the model's blocks and readies its launches. Whether or not that succeeds, a
     * device that is not NULL must be closed. */
    tg_status (*open)(const tg_model *model, void **device);
    void (*close)(void *device);

    /* Lends the host some bytes of a block, until they are unmapped. */
    tg_status (*map)(void *device, tg_place place, size_t bytes, tg_access access, void **memory);
    tg_status (*unmap)(void *device, tg_place place, void *memory);

    /* Runs launches in their order, and waits for them. */
    tg_status (*run)(void *device, tg_range launches);
    tg_status (*set_threads)(void *device, int threads);
} tg_backend;

extern const tg_backend tg_cpu_backend;
extern const tg_backend tg_opencl_backend;

#endif
