/* Decodes the samples in a batch's columns one at a time, and checks every index and count.
 * schema/wire.md specifies the encoding. */
#pragma once
#include "collector/unwind/decoded_batch.h"
#include "collector/unwind/decoded_sample.h"

struct sample_reader {
    const struct decoded_batch *batch;
    struct cursor columns[WIRE_COLUMN_COUNT];
    /* How many samples have been read. */
    size_t position;
    /* If set, the stack copies are neither decoded nor checked. They are most of the work. */
    bool skips_stacks;
    /* By event. The encoding can repeat an event's last weight. */
    uint64_t last_weights[WIRE_MAX_EVENTS];
    /* By thread. The end of a stack copy is encoded relative to the previous one. */
    uint64_t *last_stack_ends;
};

void sample_reader_init(struct sample_reader *reader, const struct decoded_batch *batch);
void sample_reader_deinit(struct sample_reader *reader);

/* Decodes the next sample. Returns false after the last sample, and at a malformed one. */
bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample);
/* Call this after sample_reader_next has returned false. Returns whether every sample was well
 * formed and the columns have no bytes left over. */
bool sample_reader_finish(const struct sample_reader *reader, struct error *err);
