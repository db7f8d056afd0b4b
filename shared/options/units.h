/* Parses numbers as people type them. Every failure is an ERROR_USAGE. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

bool units_parse_count(const char *text, uint64_t least, uint64_t most, uint64_t *count,
                       struct error *err);
/* Accepts "500ms", "10s", "1.5h", "1h30m", "30d", "2w" and so on. A bare number is seconds. */
bool units_parse_duration(const char *text, int64_t *duration_ms, struct error *err);
/* Accepts "4096", "64K", "1.5GiB", "10 MB" and so on. Every unit is a power of 1024. */
bool units_parse_size(const char *text, uint64_t *bytes, struct error *err);
bool units_parse_bool(const char *text, bool *value, struct error *err);
