/* Decodes the samples in a batch's columns one at a time, and checks every index and count.
 * schema/wire.md specifies the encoding. */
#pragma once
#include "collector/unwind/decoded_batch.h"
#include "collector/unwind/decoded_sample.h"

struct sample_reader {
    const struct decoded_batch *batch;
    struct cursor columns[WIRE_COLUMN_COUNT];
    size_t position;   /* How many samples have been read. */
    bool skips_stacks; /* If set, the stack copies, which are most of the work, are not decoded. */
    uint64_t last_weights[WIRE_MAX_EVENTS]; /* The encoding can repeat an event's last weight. */
    uint64_t *last_stack_ends; /* A stack copy's end is encoded relative to the thread's last. */
};

struct sample_reader sample_reader_over(const struct decoded_batch *batch);
void sample_reader_deinit(struct sample_reader *reader);

/* Decodes the next sample. Returns false after the last sample, and at a malformed one. */
bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample);
/* Call this after sample_reader_next has returned false. Returns whether every sample was well
 * formed and the columns have no bytes left over. */
bool sample_reader_finish(const struct sample_reader *reader, struct error *err);
