/* A session's insides, for the files that implement the interface. */
#ifndef TG_SESSION_H
#define TG_SESSION_H

#include "backend.h"

struct tg_session {
    const tg_model *model;
    void *device;
    /* The function whose folded weights are in memory, if any. */
    const tg_function *folded;
    bool is_damaged;
    /* Tensors pass through here between a file and the device. */
    unsigned char chunk[1 << 16];
};

/* Fails unless there is a session, and its state is whole. */
tg_status tg_check_session(const tg_session *session);

/* The backend's `map` and `unmap`. */
tg_status tg_map(tg_session *session, tg_place place, size_t bytes, tg_access access,
                 void **memory);
tg_status tg_unmap(tg_session *session, tg_place place, void *memory);

#endif
