/* Lets each read of a load fail in turn. It is linked with --wrap=pread. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <unistd.h>

#include "checks.h"

static int doomed, reads;

ssize_t __real_pread(int, void *, size_t, off_t);

ssize_t __wrap_pread(int descriptor, void *data, size_t bytes, off_t offset) {
    if (++reads != doomed) return __real_pread(descriptor, data, bytes, offset);
    errno = EIO;
    return -1;
}

int main(void) {
    static contents before, after;
    tg_session *session;
    int damaged = 0;
    REQUIRE(tg_open(&session, &tilegrad_small, "state.safetensors") == TG_OK);
    REQUIRE(train(session, 2) == TG_OK);
    read_state(session, "good", &before);

    for (int turn = 1;; turn++) {
        reads = 0, doomed = turn;
        tg_status status = tg_load(session, "state.safetensors");
        doomed = 0;
        if (status == TG_OK) break;
        REQUIRE(status == TG_IO_ERROR);
        if (tg_save(session, "now") == TG_DAMAGED) {
            damaged++;
            REQUIRE(train(session, 2) == TG_DAMAGED);
            REQUIRE(tg_load(session, "good") == TG_OK);
        }
        read_state(session, "now", &after);
        REQUIRE(are_same(&before, &after));
    }
    REQUIRE(damaged > 0);
    tg_close(session);
    return 0;
}
