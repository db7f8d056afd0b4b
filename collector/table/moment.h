/* Points in time as people type and read them. All are Unix seconds. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

struct moment_text {
    char text[40];
};

/* Accepts "now", an age ("15m"), Unix seconds, or ISO 8601, which is local time without a zone. */
bool moment_parse(const char *text, int64_t now, int64_t *moment, struct error *err);

/* Local time in a form that moment_parse accepts, valid until the end of the full expression. */
#define MOMENT_TEXT(moment) (moment_format(moment).text)
struct moment_text moment_format(int64_t moment);
