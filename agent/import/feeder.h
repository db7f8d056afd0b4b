/* Feeds a recording's sorted records to a pipeline, and decides where batches end.
 *
 * Those ends, and the id of each batch, follow from the records, the host's name and the labels
 * alone. The collector therefore takes a second import for duplicates, whichever binaries are at
 * hand and whatever the time. One thread at a time. */
#pragma once
#include "agent/import/recorded_system.h"
#include "agent/import/sorter.h"
#include "agent/pipeline/pipeline.h"

/* The feeder borrows all that this points to. */
struct feeder_setup {
    const struct header *header;
    struct plan *plan; /* The feeder lists its events. */
    struct recorded_system *system;
    struct binaries *binaries;
    int64_t wall_offset_ns;
    void (*deliver)(void *context, struct batch *batch); /* Takes the batch over. */
    void *context;
};

struct feeder;

struct feeder *feeder_create(const struct feeder_setup *setup);
void feeder_destroy(struct feeder *feeder); /* Accepts NULL. */

/* False if the record contradicts what the user gave. */
bool feeder_add(struct feeder *feeder, const struct sorted_record *sorted, struct error *err);
/* Delivers the last batch, which also reports the samples that could not be read. */
void feeder_finish(struct feeder *feeder, uint64_t malformed_count);

struct pipeline_totals feeder_totals(const struct feeder *feeder);
