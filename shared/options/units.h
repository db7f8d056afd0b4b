/* Numbers as people type them. Failures are usage errors. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

bool units_parse_count(const char *text, uint64_t least, uint64_t most, uint64_t *count,
                       struct error *err);
/* "500ms", "10s", "1.5h", "1h30m", "30d", "2w"; a bare number is seconds. */
bool units_parse_duration(const char *text, int64_t *duration_ms, struct error *err);
/* "4096", "64K", "1.5GiB", "10 MB"; every unit is a power of 1024. */
bool units_parse_size(const char *text, uint64_t *bytes, struct error *err);
bool units_parse_bool(const char *text, bool *value, struct error *err);
