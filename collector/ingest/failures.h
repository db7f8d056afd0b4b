/* Warns when different batches keep failing and none is stored, and no other warning says why. An
 * example is a parked/ directory that cannot be written. Use it on the event loop's thread. */
#pragma once
#include "collector/store/store.h"

/* Set the first field, which is borrowed, and zero the rest. */
struct batch_failures {
    struct warnings *warnings;
    unsigned count;        /* The failures since a batch was last stored. */
    struct batch_id first; /* The first batch among them. */
    bool has_other_batch;
    int64_t last_ms;
};

/* Returns whether batches have now failed several times in a row, be it only one of them. */
bool batch_failures_add(struct batch_failures *failures, const struct batch_id *id,
                        const struct error *err);
void batch_failures_reset(struct batch_failures *failures); /* Call it when a batch is on disk. */
void batch_failures_tend(struct batch_failures *failures);  /* Call it once a second. */
