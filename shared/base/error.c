#include "shared/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void describe(struct error *err, const char *cause, const char *format, va_list args)
{
    char text[sizeof err->text]; /* The cause and the arguments may point into err->text. */
    size_t used = (size_t)vsnprintf(text, sizeof text, format, args);
    if (*cause && used < sizeof text)
        snprintf(text + used, sizeof text - used, ": %.*s", (int)sizeof text - 3, cause);
    memcpy(err->text, text, sizeof text);
}

bool error_set(struct error *err, enum error_kind kind, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    describe(err, "", format, args);
    va_end(args);
    err->kind = kind;
    err->errno_value = 0;
    return false;
}

bool error_errno(struct error *err, const char *format, ...)
{
    char cause[128];
    err->errno_value = errno;
    err->kind = ERROR_SYSTEM;
    va_list args;
    va_start(args, format);
    describe(err, strerror_r(err->errno_value, cause, sizeof cause), format, args);
    va_end(args);
    return false;
}

bool error_wrap(struct error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    describe(err, err->text, format, args);
    va_end(args);
    return false;
}
