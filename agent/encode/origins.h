/* Says where in its recording each imported sample comes from, so that a store can leave out what
 * it has from another copy of the recording, however long that copy was. schema/wire.md has the
 * format. One thread at a time.
 *
 * Batches cannot serve for that. They hold samples in time order, while a cut copy is a prefix in
 * the order of the file, where perf writes the CPUs in turn. */
#pragma once
#include "agent/encode/batch.h"
#include "agent/model/record.h"

#define ORIGINS_KEYS 5

struct origins {
    /* The host name that a copy without a host name is stored under, if it should count as the same
     * recording, or else NULL. */
    const char *host_alias;

    /* Private. */
    uint64_t hash, sample_count, first_part, part;
    uint64_t lost_totals[LOSS_REASON_COUNT];
    /* These describe the open batch. */
    struct map row_by_part; /* Values are row numbers + 1. */
    struct buffer part_rows, places, checks;
    uint64_t last_place;
};

void origins_deinit(struct origins *origins);

/* Adds bytes that tell one recording from another to the hash behind later origins. */
void origins_hash(struct origins *origins, const void *bytes, size_t size);
/* Returns the origin of the next sample in the file, whose bytes must have been hashed. */
struct origin origins_next(struct origins *origins);

/* Notes the origin of the next sample in the open batch. */
void origins_add_to_batch(struct origins *origins, struct origin origin);
/* Packs ORIGINS_KEYS entries of the body of the open batch, which has these losses. */
void origins_close_batch(struct origins *origins, const struct losses *losses, struct buffer *out);
