/* Lets each allocation of the runtime fail in turn. It is linked with --wrap for each allocator. */
#include <errno.h>
#include <pthread.h>

#include "checks.h"

/* The allocation with this number fails, counting from 1. */
static int doomed, allocations;

static int fails(void) {
    return ++allocations == doomed;
}

void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
int __real_posix_memalign(void **, size_t, size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_malloc(size_t bytes) {
    return fails() ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return fails() ? NULL : __real_calloc(count, bytes);
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return fails() ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    return fails() ? EAGAIN : __real_pthread_create(thread, attributes, function, argument);
}

static tg_session *session;

static tg_status open_session(void) {
    tg_status status = tg_open(&session, &tilegrad_small, "state.safetensors");
    REQUIRE((status == TG_OK) == (session != NULL));
    return status;
}

static tg_status add_threads(void) {
    return tg_set_threads(session, 4);
}

static tg_status load(void) {
    return tg_load(session, "state.safetensors");
}

/* Returns how many allocations the action makes. */
static int fail_in_turn(tg_status (*action)(void)) {
    static contents before, after;
    for (int turn = 1;; turn++) {
        if (session) read_state(session, "now", &before);
        allocations = 0, doomed = turn;
        tg_status status = action();
        doomed = 0;
        if (status == TG_OK) {
            REQUIRE(allocations == turn - 1);
            return allocations;
        }
        REQUIRE(status == TG_NO_MEMORY && *tg_last_error());
        if (session) {
            read_state(session, "now", &after);
            REQUIRE(are_same(&before, &after));
            REQUIRE(train(session, 2) == TG_OK);
        }
    }
}

int main(void) {
    REQUIRE(fail_in_turn(open_session) > 0);
    REQUIRE(fail_in_turn(add_threads) > 0);
    REQUIRE(fail_in_turn(load) > 0);

    allocations = 0;
    REQUIRE(train(session, 2) == TG_OK);
    REQUIRE(train(session, 3) == TG_BAD_VALUE);
    REQUIRE(tg_set_seed(session, 1) == TG_OK);
    REQUIRE(tg_set_learning_rate(session, TG_ALL_GROUPS, 0.1) == TG_OK);
    REQUIRE(tg_save(session, "now") == TG_OK);
    REQUIRE(allocations == 0);
    tg_close(session);
    return 0;
}
