/* Merges old time buckets into wider ones (a rollup), thins them, and deletes them. Only the writer
 * thread uses it, in transactions that store no batches.
 *
 * Each call does a limited amount of work, on whole blocks. A block has a host's samples together
 * with its coverage and losses, so they agree at every commit. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/sample_writer.h"

struct aging_thinned {
    uint64_t buckets, rows_before, rows_after;
};

/* Set the first two fields, which are borrowed, and zero the rest. */
struct aging {
    struct db *db;
    struct sample_writer *writer;
    bool is_evicting; /* The last aging_evict deleted only a part of a time bucket. */
    /* If set, aging_expire takes one bucket a call, even if several have the same age. */
    bool expires_singly;
    int64_t leaves_chunks_of;     /* Deleting the bucket with this id leaves its rows of _chunks. */
    struct aging_thinned thinned; /* aging_thin adds to this, and the caller resets it. */

    /* The state of the current call. */
    size_t spent_rows;
    struct block block;
    /* Maps a series id to that of the series without pid and thread, or to its stratum. */
    struct map series;
};

struct aging_dropped {
    uint64_t buckets, samples;
    uint64_t unsent_samples; /* How many of the deleted samples had not been forwarded. */
};

void aging_deinit(struct aging *aging);

/* The functions below return true if they found work, and should then be called again. While
 * forwarding is on, the first three stop at the first unsent bucket. */
bool aging_roll_up(struct aging *aging, int64_t width_s, int64_t cutoff);
bool aging_thin(struct aging *aging, const struct store_policy *policy, int64_t now);
bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped);
/* Frees at most about `bytes` by deleting the oldest time buckets, but never the last one left. */
bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped);
/* Deletes hosts that have nothing stored, and were last seen before the cutoff. */
bool aging_forget_hosts(struct aging *aging, int64_t cutoff);
