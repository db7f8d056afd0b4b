/* A block in memory: one host's samples of one event in one time bucket, with the samples that it
 * lost and the time for which it was sampling. A zeroed struct is an empty block. */
#pragma once
#include <jansson.h>

#include "collector/model/thinning.h"
#include "shared/base/memory.h"

struct block_key {
    int64_t bucket_id, host_id, event_id;
};

struct block_coverage {
    int64_t hz;
    /* The agent sampled for watched_ms, between first_ms and end_ms after the bucket's start. If
     * end_ms is not after first_ms, the block only has samples or losses that were sent late. */
    int64_t watched_ms, first_ms, end_ms;
    uint64_t sampled; /* The number of samples, whether stored or lost. */
};

struct block {
    struct block_key key;
    int64_t id, chunks; /* Where it is stored. */
    bool is_sent;       /* Forwarding can skip it. */
    bool has_coverage;
    struct block_coverage coverage;
    json_t *losses;    /* An object that maps reasons to counts, or NULL. */
    double thinned_by; /* The factor by which its rows have been thinned; 0 means 1. */
    ARRAY(struct thinning_row) rows;
};

void block_deinit(struct block *block);
