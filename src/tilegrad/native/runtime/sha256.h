/* As much of SHA-256 (FIPS 180-4) as turns a seed into a key. */
#ifndef TG_SHA256_H
#define TG_SHA256_H

#include <stdint.h>

/* The first four bytes of the digest, big-endian. The text must be shorter than 56 bytes. */
uint32_t tg_sha256_first_word(const char *text);

#endif
