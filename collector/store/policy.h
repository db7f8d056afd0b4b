/* How long, how finely and within what size samples are kept. All zeroes keeps everything. */
#pragma once
#include "shared/options/options.h"

enum {
    POLICY_MAX_ROLLUPS = 8
};

struct policy {
    struct policy_rollup {
        int64_t width_s, age_s;
    } rollups[POLICY_MAX_ROLLUPS]; /* Both numbers rise. */
    size_t rollup_count;
    int64_t retention_s;
    uint64_t max_bytes;
};

/* Reads --rollup, --retention and --max-size, with their defaults. */
bool policy_read(struct policy *policy, const struct options *options, int64_t resolution_s,
                 struct error *err);
