/* Feeds a recording's sorted records to a pipeline, and decides where each batch ends.
 *
 * The boundaries and ids of the batches depend only on the records, the host name and the labels.
 * They do not depend on the current time, or on which binaries are available. If a recording is
 * imported twice, the collector therefore recognises the batches as duplicates. Use a feeder from
 * one thread at a time. */
#pragma once
#include "agent/import/recorded_system.h"
#include "agent/import/sorter.h"
#include "agent/pipeline/pipeline.h"

/* The feeder borrows everything that this struct points to. */
struct feeder_setup {
    const struct header *header;
    struct plan *plan; /* The feeder adds the recording's events to the plan. */
    struct recorded_system *system;
    struct binaries *binaries;
    int64_t wall_offset_ns;
    void (*deliver)(void *context, struct batch *batch); /* Takes ownership of the batch. */
    void *context;
};

struct feeder;

struct feeder *feeder_create(const struct feeder_setup *setup);
void feeder_destroy(struct feeder *feeder); /* Accepts NULL. */

/* Feeds one record. Fails if the record shows that --kallsyms is from another kernel. */
bool feeder_add(struct feeder *feeder, const struct sorted_record *sorted, struct error *err);
/* Delivers the last batch, which also reports malformed_count unreadable samples as lost. */
void feeder_finish(struct feeder *feeder, uint64_t malformed_count);

struct pipeline_totals feeder_totals(const struct feeder *feeder);
