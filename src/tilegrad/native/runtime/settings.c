/* The learning rate, the seed and the threads. */
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "session.h"
#include "sha256.h"

#define MOST_THREADS 1024

/* Overwrites a few bytes, `skip` bytes after a place. */
static tg_status overwrite(tg_session *session, tg_place place, size_t skip, const void *data,
                           size_t bytes) {
    void *memory;
    TG_TRY(tg_map(session, place, skip + bytes, TG_WRITE, &memory));
    memcpy((unsigned char *)memory + skip, data, bytes);
    return tg_unmap(session, place, memory);
}

static tg_status set_term(tg_session *session, const tg_rate_term *term, double rate) {
    volatile double product = term->slope * rate; /* Python rounds it before the sum. */
    double wide = term->base + product;
    if (term->dtype == TG_FLOAT64)
        return overwrite(session, term->vector, term->position * sizeof wide, &wide, sizeof wide);
    float narrow = (float)wide;
    return overwrite(session, term->vector, term->position * sizeof narrow, &narrow, sizeof narrow);
}

tg_status tg_set_learning_rate(tg_session *session, int group, double rate) {
    TG_TRY(tg_check_session(session));
    const tg_model *model = session->model;
    if (!model->group_count)
        return tg_fail(TG_BAD_ARGUMENT, "no function steps one of tilegrad's own optimizers, so "
                                        "there is no learning rate to set");
    if (group < TG_ALL_GROUPS || group >= model->group_count)
        return tg_fail(TG_BAD_ARGUMENT, "the parameter groups are 0 to %d, not %d",
                       model->group_count - 1, group);
    if (!(rate >= 0 && rate <= FLT_MAX))
        return tg_fail(TG_BAD_ARGUMENT, "a learning rate is finite and at least 0, not %g", rate);

    session->folded = NULL;
    for (size_t i = 0; i < model->rate_term_count; i++) {
        const tg_rate_term *term = &model->rate_terms[i];
        if (group == TG_ALL_GROUPS || group == term->group) TG_TRY(set_term(session, term, rate));
    }
    return TG_OK;
}

/* As in Python, the key is the start of the digest of the seed's digits. */
tg_status tg_set_seed(tg_session *session, uint64_t seed) {
    TG_TRY(tg_check_session(session));
    if (!session->model->random) return TG_OK;

    char digits[21];
    snprintf(digits, sizeof digits, "%" PRIu64, seed);
    uint32_t word = tg_sha256_first_word(digits);
    unsigned char key_and_draws[8] = {0};
    for (int i = 0; i < 4; i++) key_and_draws[i] = (unsigned char)(word >> (24 - 8 * i));
    return overwrite(session, *session->model->random, 0, key_and_draws, sizeof key_and_draws);
}

tg_status tg_set_threads(tg_session *session, int threads) {
    TG_TRY(tg_check_session(session));
    if (threads < 1 || threads > MOST_THREADS)
        return tg_fail(TG_BAD_ARGUMENT, "a session has 1 to %d threads, not %d", MOST_THREADS,
                       threads);
    return session->model->backend->set_threads(session->device, threads);
}
