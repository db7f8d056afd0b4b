/* Holds the walks that have arrived, until the samples that they belong to are handled.
 *
 * A walk and its sample are made in one interrupt, but travel in different rings. Some kernels read
 * the clock for the sample just before the walk, and some just after. So a sample takes the walk of
 * its thread that is nearest in time. All zeroes is an empty set. One thread at a time. */
#pragma once
#include "agent/runtimes/walk_records.h"
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"
#include "shared/base/map.h"

struct pending_walks {
    struct buffer records;
    ARRAY(struct pending_walk) walks;
    struct map threads;  /* By tid, the numbers of the thread's first and last walk. */
    uint64_t typical_ns; /* A moving average of the time that a walk takes. */
};

void pending_walks_deinit(struct pending_walks *pending);
/* Copies a walk_record with its frames. The walks of a thread must come in order. */
void pending_walks_add(struct pending_walks *pending, struct cursor record);
/* Returns a sample's walk or NULL, and drops the thread's earlier walks. The result is valid until
 * the next call of either other function. */
struct walk_record *pending_walks_take(struct pending_walks *pending, uint32_t tid,
                                       uint64_t time_ns);
/* Drops the walks that no sample after this time can take. */
void pending_walks_expire(struct pending_walks *pending, uint64_t time_ns);
