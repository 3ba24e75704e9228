/* Loads mutations of a good state file: fuzz_state ROUNDS SEED
 *
 * Each must load, or be turned down as a bad state and change nothing.
 */
#include "checks.h"

static uint64_t seed;

static size_t below(size_t limit) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(seed >> 33) % limit;
}

static const char *const PIECES[] = {
    "\"",      "\\",      "\\u",       "\\u0000",        "\\ud83d",   "\\ud83d\\ude00",
    "\\udc00", "\\u00e9", "{",         "}",              "[",         "]",
    ",",       ":",       "-1",        "1e9",            "null",      "18446744073709551615",
    "0",       " ",       "\"shape\"", "\"random\"",     "\"dtype\"", "18446744073709551616",
    "[]",      "{}",      "%s%n",      "\"__metadata__\"",
};

/* Replaces `removed` bytes of the header, and mostly keeps its length right. */
static void splice(contents *file, uint64_t *length, size_t removed, const void *added,
                   size_t count) {
    unsigned char copy[400];
    size_t at = 8 + below(*length - removed);
    memcpy(copy, added, count);
    memmove(file->bytes + at + count, file->bytes + at + removed, file->size - at - removed);
    memcpy(file->bytes + at, copy, count);
    file->size += count - removed;
    *length += count - removed;
}

static void mutate(contents *file) {
    uint64_t length;
    memcpy(&length, file->bytes, sizeof length);
    for (size_t edits = 1 + below(3); edits--;) {
        const char *piece = PIECES[below(sizeof PIECES / sizeof *PIECES)];
        unsigned char *byte = &file->bytes[8 + below(length)];
        switch (below(6)) {
        case 0: *byte = (unsigned char)below(256); break;
        case 1: splice(file, &length, below(4), piece, strlen(piece)); break;
        case 2: splice(file, &length, below(100), "", 0); break;
        case 3: splice(file, &length, 0, byte, below(400)); break;
        default:
            while (byte < file->bytes + 8 + length && (*byte < '0' || *byte > '9')) byte++;
            *byte = (unsigned char)('0' + below(10));
        }
    }
    switch (below(12)) {
    case 0: file->size = below(file->size); break;
    case 1: length = below(length); break;
    case 2: length ^= UINT64_C(1) << below(64); break;
    }
    memcpy(file->bytes, &length, sizeof length);
}

int main(int argc, char **argv) {
    static contents good, bad, now;
    tg_session *session;
    REQUIRE(argc == 3 && tg_open(&session, &tilegrad_small, "state.safetensors") == TG_OK);
    REQUIRE(train(session, 2) == TG_OK);
    read_state(session, "good", &good);
    seed = strtoull(argv[2], NULL, 10);

    long rounds = atol(argv[1]), loaded = 0;
    for (long round = 0; round < rounds; round++) {
        bad = good;
        mutate(&bad);
        bad.bytes[good.size - 9] ^= 1; /* Among the data, so that a part of a load would show. */
        remove("bad");
        FILE *stream = fopen("bad", "wb");
        REQUIRE(stream && fwrite(bad.bytes, 1, bad.size, stream) == bad.size && !fclose(stream));

        tg_status status = tg_load(session, "bad");
        if (status == TG_OK) {
            loaded++;
            REQUIRE(tg_load(session, "good") == TG_OK);
        } else {
            REQUIRE(status == TG_BAD_STATE);
        }
        if (round % 256 == 0) {
            read_state(session, "now", &now);
            REQUIRE(are_same(&now, &good));
        }
    }
    printf("%ld\n", loaded);
    tg_close(session);
    return 0;
}
