/* Empties old buckets: into wider ones, or for good. It belongs to the writer's thread, and works
 * inside transactions that hold no batches.
 *
 * A call moves a bounded number of blocks together with their share of _samples and _totals, so
 * the three agree at every commit. Coverage and losses follow a bucket's last block. */
#pragma once
#include "collector/store/policy.h"
#include "collector/store/write/sample_writer.h"

struct aging;

struct aging_dropped {
    uint64_t buckets, samples;
    uint64_t unsent_samples; /* Those of them that were yet to be forwarded. */
};

struct aging *aging_create(struct db *db, struct sample_writer *writer); /* Borrows both. */
void aging_destroy(struct aging *aging);                                 /* Accepts NULL. */

/* These return whether they found work, and so should be called again. The first two wait for what
 * a running collector has yet to forward. */
bool aging_roll_up(struct aging *aging, const struct policy_rollup *rollup, int64_t now);
bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped);
/* Drops the oldest buckets, up to about that many bytes, but never the last one. */
bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped);
/* Whether aging_evict has left a bucket half empty. */
bool aging_is_evicting(const struct aging *aging);
