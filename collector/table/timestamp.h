/* Converts between Unix seconds and times as people type and read them. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

struct timestamp_text {
    char text[40];
};

/* Accepts "now", an age such as "15m", Unix seconds, or ISO 8601 (local time if no zone). */
bool timestamp_parse(const char *text, int64_t now, int64_t *unix_s, struct error *err);

/* Yields the local time in ISO 8601. The text is valid until the end of the full expression. */
#define TIMESTAMP_TEXT(unix_s) (timestamp_format(unix_s).text)
struct timestamp_text timestamp_format(int64_t unix_s);
