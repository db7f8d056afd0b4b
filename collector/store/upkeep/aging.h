/* Rolls old buckets up into wider ones, and deletes buckets. Only the writer thread uses it, in
 * transactions that store no batches.
 *
 * Each call does a limited amount of work. It moves or deletes whole blocks together with their
 * share of _samples and _totals, so that the three agree at every commit. A bucket's coverage and
 * losses are moved or deleted after its last block. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/sample_writer.h"

/* Set the first two fields, which are borrowed, and zero the rest. */
struct aging {
    struct db *db;
    struct sample_writer *writer;
    bool is_evicting; /* The last aging_evict stopped in the middle of a bucket. */

    /* The state of the current step. `taken` holds the rows of the deleted blocks, and `moved`
     * holds the same rows under their new bucket and series. */
    size_t spent_rows;
    struct sample_rows taken, moved;
    struct map rolled_series; /* Maps a series id to that of the series without pid and thread. */

    /* The block that take_block deleted last. */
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
/* Deletes the oldest buckets, except the last one left, to free at most about that many bytes. */
bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped);
