/* The message that goes with a failed call. */
#ifndef TG_ERROR_H
#define TG_ERROR_H

#include "tilegrad.h"

/* Sets this thread's message, and returns `status`. */
__attribute__((format(printf, 2, 3))) tg_status tg_fail(tg_status status, const char *format, ...);

/* Adds to the end of the message. */
__attribute__((format(printf, 1, 2))) void tg_explain(const char *format, ...);

/* Returns from the calling function if `call` fails. */
#define TG_TRY(call)                                                                               \
    do {                                                                                           \
        tg_status tried_ = (call);                                                                 \
        if (tried_ != TG_OK) return tried_;                                                        \
    } while (0)

#endif
