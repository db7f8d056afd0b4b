/* Rolls old buckets up into wider ones, and deletes buckets. Only the writer thread uses it, in
 * transactions that store no batches.
 *
 * Each call does a limited amount of work. It moves or deletes whole blocks together with their
 * share of _samples and _totals, so that the three agree at every commit. A bucket's coverage and
 * losses are moved or deleted after its last block. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/sample_writer.h"

struct aging;

struct aging_dropped {
    uint64_t buckets, samples;
    uint64_t unsent_samples; /* How many of the deleted samples had not been forwarded. */
};

/* Borrows both arguments. */
struct aging *aging_create(struct db *db, struct sample_writer *writer);
void aging_destroy(struct aging *aging); /* Accepts NULL. */

/* The next three functions return whether they found work, in which case they should be called
 * again. While forwarding is on, aging_roll_up and aging_expire stop at the first bucket that has
 * not been sent. */
bool aging_roll_up(struct aging *aging, const struct store_rollup *rollup, int64_t now);
bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped);
/* Deletes the oldest buckets to free at most about that many bytes. It never deletes the only
 * remaining bucket. */
bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped);
/* Returns whether the last aging_evict stopped in the middle of a bucket. */
bool aging_is_evicting(const struct aging *aging);
