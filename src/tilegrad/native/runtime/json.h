/* Reads the part of JSON that safetensors headers use: objects, arrays, strings and counts.
 *
 * The caller asks for what it expects next. If that is not there, the reader has failed for good:
 * it then gives empty values and ends every loop, so one check at the end is enough.
 */
#ifndef TG_JSON_H
#define TG_JSON_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char *at;
    char *end;
    bool has_failed;
} tg_json;

/* Passes over `token` if it is next. */
bool tg_json_accept(tg_json *json, const char *token);
void tg_json_expect(tg_json *json, const char *token);

/* Whether an item follows. Loop over an array with
 *
 *     for (bool more = tg_json_first(json, "[", "]"); more; more = tg_json_next(json, "]"))
 */
bool tg_json_first(tg_json *json, const char *open, const char *close);
bool tg_json_next(tg_json *json, const char *close);

/* Strings are decoded where they lie. A key is a string and its colon. */
const char *tg_json_string(tg_json *json);
const char *tg_json_key(tg_json *json);
uint64_t tg_json_count(tg_json *json);

/* Whether all has gone well, and only white space is left. */
bool tg_json_finish(tg_json *json);

#endif
