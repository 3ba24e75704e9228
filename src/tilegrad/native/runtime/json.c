#include "json.h"

#include <stddef.h>
#include <string.h>

static void fail(tg_json *json) {
    json->has_failed = true;
    json->at = json->end;
}

/* The next byte, or zero at the end. */
static char peek(const tg_json *json) {
    return json->at < json->end ? *json->at : '\0';
}

static char take(tg_json *json) {
    return json->at < json->end ? *json->at++ : '\0';
}

static void skip_space(tg_json *json) {
    while (peek(json) && strchr(" \t\r\n", peek(json))) json->at++;
}

bool tg_json_accept(tg_json *json, const char *token) {
    size_t length = strlen(token);
    skip_space(json);
    if ((size_t)(json->end - json->at) < length || memcmp(json->at, token, length)) return false;
    json->at += length;
    return true;
}

void tg_json_expect(tg_json *json, const char *token) {
    if (!tg_json_accept(json, token)) fail(json);
}

bool tg_json_first(tg_json *json, const char *open, const char *close) {
    tg_json_expect(json, open);
    return !json->has_failed && !tg_json_accept(json, close);
}

bool tg_json_next(tg_json *json, const char *close) {
    if (tg_json_accept(json, ",")) return true;
    tg_json_expect(json, close);
    return false;
}

static uint32_t four_hex_digits(tg_json *json) {
    static const char digits[] = "0123456789abcdef0123456789ABCDEF";
    uint32_t value = 0;
    for (int i = 0; i < 4; i++) {
        char digit = take(json);
        const char *found = digit ? strchr(digits, digit) : NULL;
        if (!found) {
            fail(json);
            return 0;
        }
        value = value * 16 + (uint32_t)(found - digits) % 16;
    }
    return value;
}

/* The character that follows a backslash stands for. Zero if there is none, or it is NUL. */
static uint32_t escaped(tg_json *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char letter = take(json);
    if (letter != 'u') {
        const char *found = strchr(letters, letter);
        return found ? (uint32_t)meanings[found - letters] : 0;
    }
    uint32_t high = four_hex_digits(json);
    if (high < 0xd800 || high > 0xdfff) return high;
    if (high > 0xdbff || take(json) != '\\' || take(json) != 'u') return 0;
    uint32_t low = four_hex_digits(json);
    if (low < 0xdc00 || low > 0xdfff) return 0;
    return 0x10000 + (high - 0xd800) * 0x400 + (low - 0xdc00);
}

/* UTF-8 is never longer than the escape that it replaces. */
static char *put_utf8(char *to, uint32_t code) {
    static const uint32_t leads[] = {0x00, 0xc0, 0xe0, 0xf0};
    int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *to++ = (char)(leads[more] | code >> 6 * more);
    while (more--) *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return to;
}

const char *tg_json_string(tg_json *json) {
    tg_json_expect(json, "\"");
    char *start = json->at, *to = start;
    for (char byte; (unsigned char)(byte = take(json)) >= ' ';) {
        if (byte == '"') {
            *to = '\0';
            return start;
        }
        if (byte == '\\') {
            uint32_t code = escaped(json);
            if (!code) break;
            to = put_utf8(to, code);
        } else {
            *to++ = byte;
        }
    }
    fail(json);
    return "";
}

const char *tg_json_key(tg_json *json) {
    const char *key = tg_json_string(json);
    tg_json_expect(json, ":");
    return key;
}

static bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

uint64_t tg_json_count(tg_json *json) {
    uint64_t count = 0;
    skip_space(json);
    if (!is_digit(peek(json))) fail(json);
    while (is_digit(peek(json))) {
        uint64_t digit = (uint64_t)(take(json) - '0');
        if (count > (UINT64_MAX - digit) / 10) fail(json);
        count = count * 10 + digit;
    }
    return json->has_failed ? 0 : count;
}

bool tg_json_finish(tg_json *json) {
    skip_space(json);
    return !json->has_failed && json->at == json->end;
}
