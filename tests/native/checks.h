/* What the C tests of the small classifier share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilegrad_small.h"

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, tg_last_error());          \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

typedef struct {
    size_t size;
    unsigned char bytes[1 << 15];
} contents;

static inline void read_file(const char *path, contents *file) {
    FILE *stream = fopen(path, "rb");
    REQUIRE(stream);
    file->size = fread(file->bytes, 1, sizeof file->bytes, stream);
    REQUIRE(feof(stream));
    fclose(stream);
}

/* Saves by way of `path`. */
static inline void read_state(tg_session *session, const char *path, contents *state) {
    REQUIRE(tg_save(session, path) == TG_OK);
    read_file(path, state);
}

static inline int are_same(const contents *a, const contents *b) {
    return a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0;
}

static inline tg_status train(tg_session *session, int64_t last_label) {
    float images[6 * 2 * 5 * 5], loss;
    int64_t labels[6] = {0, 1, 2, 0, 1, last_label};
    for (int i = 0; i < 6 * 2 * 5 * 5; i++) images[i] = (float)(i % 7 - 3);
    tg_input inputs[] = {{images, sizeof images}, {labels, sizeof labels}};
    return tg_call(session, "train", inputs, 2, &(tg_output){&loss, sizeof loss}, 1);
}
