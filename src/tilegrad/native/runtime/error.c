#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static __thread char message[1024];

static void append(const char *format, va_list arguments) {
    size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, arguments);
}

tg_status tg_fail(tg_status status, const char *format, ...) {
    va_list arguments;
    message[0] = '\0';
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
    return status;
}

void tg_explain(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
}

const char *tg_last_error(void) {
    return message;
}
