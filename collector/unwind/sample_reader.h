/* Steps through the samples in a batch's columns, checking each. */
#pragma once
#include "collector/unwind/decoded_batch.h"

struct sample_reader {
    const struct batch *batch;
    struct cursor columns[WIRE_COLUMN_COUNT];
    size_t position;
    bool skips_stacks;                 /* Leaves the largest column unread and unchecked. */
    uint64_t weights[WIRE_MAX_EVENTS]; /* Each event's last. */
    uint64_t *stack_ends;              /* Each thread's last. */
};

void sample_reader_init(struct sample_reader *reader, const struct batch *batch);
void sample_reader_deinit(struct sample_reader *reader);

/* False after the last sample, and at one that is malformed. */
bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample);
/* After that: whether all the samples were read, and nothing is left over. */
bool sample_reader_check(const struct sample_reader *reader, struct error *err);
