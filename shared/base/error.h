/* A function that fails fills its caller's struct error, and returns false or NULL. */
#pragma once
#include <stdbool.h>

enum error_kind {
    ERROR_NONE,
    ERROR_USAGE,   /* The user asked for something wrong; programs exit with 2. */
    ERROR_INPUT,   /* Malformed or unsupported data: trying again will not help. */
    ERROR_SYSTEM,  /* The system refused; errno_value may say why. */
    ERROR_TIMEOUT, /* A deadline passed. */
    ERROR_BUSY,    /* A resource is locked or in full use, so a later attempt may work. */
};

struct error {
    enum error_kind kind;
    int errno_value;
    char text[512]; /* The message for the user. */
};

#define PRINTF_LIKE(format_index) \
    __attribute__((format(printf, format_index, (format_index) + 1), nonnull(format_index)))

/* These three fill err and return false, so that a caller can write `return error_set(...)`.
 * error_errno appends the text for errno, and error_wrap puts context before the existing text. */
bool error_set(struct error *err, enum error_kind kind, const char *format, ...) PRINTF_LIKE(3);
bool error_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2);
bool error_wrap(struct error *err, const char *format, ...) PRINTF_LIKE(2);
