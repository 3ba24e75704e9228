/* Opens the OpenCL build or, failing that, the CPU build, and takes a step. */
#include "checks.h"
#include "tilegrad_gpu.h"

int main(void) {
    tg_session *session;
    tg_status status = tg_open(&session, &tilegrad_gpu, "state.safetensors");
    if (status != TG_OK) {
        REQUIRE(status == TG_DEVICE_ERROR && !session);
        printf("%s\n", tg_last_error());
        REQUIRE(tg_open(&session, &tilegrad_small, "state.safetensors") == TG_OK);
    }
    REQUIRE(train(session, 2) == TG_OK);
    REQUIRE(tg_save(session, "trained.safetensors") == TG_OK);
    tg_close(session);
    return 0;
}
