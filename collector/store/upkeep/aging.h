/* Merges old time buckets into wider ones (a rollup), and deletes buckets. Only the writer thread
 * uses it, in transactions that store no batches.
 *
 * Each call does a limited amount of work. It moves or deletes whole rows of _blocks (packed
 * samples) together with their share of _samples and _totals, so that the three tables agree at
 * every commit. A bucket's rows in _coverage and _losses follow after its last block. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/sample_writer.h"

/* Set the first two fields, which are borrowed, and zero the rest. */
struct aging {
    struct db *db;
    struct sample_writer *writer;
    bool is_evicting; /* The last aging_evict deleted only a part of a time bucket. */

    /* The state of the current call. `taken` holds the samples that were deleted from _blocks, and
     * in a rollup `moved` holds the same samples under their new bucket and series. */
    size_t spent_rows;
    struct sample_rows taken, moved;
    struct map rolled_series; /* Maps a series id to that of the series without pid and thread. */

    /* These describe the row of _blocks that take_block deleted last. */
    int64_t host_id, event_id;
    bool is_sent;
    struct sample_rows rows;
    struct buffer packed;
};

struct aging_dropped {
    uint64_t buckets, samples;
    uint64_t unsent_samples; /* How many of the deleted samples had not been forwarded. */
};

void aging_deinit(struct aging *aging);

/* The next three functions return true if they found work, and should then be called again. While
 * forwarding is on, aging_roll_up and aging_expire stop at the first unsent bucket. */
bool aging_roll_up(struct aging *aging, const struct store_rollup *rollup, int64_t now);
bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped);
/* Frees at most about `bytes` by deleting the oldest time buckets, but never the last one left. */
bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped);
