/* Decodes an agent's batch, and checks every index and count. schema/wire.md specifies the format.
 * The tables are decoded at once. The samples stay in their encoded columns, for a sample_reader to
 * decode one at a time. */
#pragma once
#include "collector/model/unwind_rule.h"
#include "collector/unwind/decoded_sample.h"
#include "shared/wire/framing.h"

/* With the host and the pid, this identifies a thread from one batch to the next. */
struct thread_identity {
    uint32_t tid;
    uint64_t instance; /* Differs between any two address spaces that had the same pid. */
};

struct decoded_batch {
    struct sample_batch model; /* The resolver adds the locations, stacks and samples. */
    ARRAY(struct thread_identity) threads; /* One for each of model.threads. */
    ARRAY(bool) is_offered; /* For each of the batch's binaries, whether the agent can upload it. */
    ARRAY(struct jit_unwind_table) unwind_tables; /* Empty, or one for each binary. */
    /* The address table. Samples refer to every code address by its index here. is_return is false
     * in all entries, because it depends on where in a stack the address appears. */
    ARRAY(struct location) addresses;
    const struct arch *arch; /* The host's architecture, or NULL if it is unknown. */
    size_t sample_count;
    struct cursor columns[WIRE_COLUMN_COUNT]; /* These point into the body. */

    struct buffer body;       /* The batch's encoded bytes, after decompression. */
    struct document document; /* Owns the strings that `model` points to. */
};

/* Decompresses a body and decodes it. The batch must start as zeroes, and needs
 * decoded_batch_deinit even after a failure. */
bool decoded_batch_decompress(struct decoded_batch *batch, ZSTD_DCtx *context,
                              struct cursor compressed, struct error *err);
/* Decodes a body that is already decompressed. The batch borrows the body. */
bool decoded_batch_parse(struct decoded_batch *batch, struct cursor body, struct error *err);
/* Frees the body and the address table, which only unwinding needs. batch->model stays valid. */
void decoded_batch_free_columns(struct decoded_batch *batch);
void decoded_batch_deinit(struct decoded_batch *batch);

struct sample_reader {
    const struct decoded_batch *batch;
    struct cursor columns[WIRE_COLUMN_COUNT];
    size_t position;   /* How many samples have been read. */
    bool skips_stacks; /* If set, the stack copies, which are most of the work, are not decoded. */
    /* Each event's latest weight, which a sample repeats by encoding 0. */
    uint64_t last_weights[WIRE_MAX_EVENTS];
    /* Where each thread's latest stack copy ended. The next end is encoded relative to it. */
    uint64_t *last_stack_ends;
};

struct sample_reader sample_reader_over(const struct decoded_batch *batch);
void sample_reader_deinit(struct sample_reader *reader);

/* Decodes the next sample. Returns false after the last sample, and at a malformed one. */
bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample);
/* Call this after sample_reader_next has returned false. Returns whether every sample was well
 * formed and the columns have no bytes left over. */
bool sample_reader_finish(const struct sample_reader *reader, struct error *err);

/* Decodes the native frames after one of a sample's items of WIRE_ITEM_LEAVE, as far as the
 * unwinder needs a sample. */
void decoded_batch_read_stretch(const struct decoded_batch *batch,
                                const struct decoded_sample *sample,
                                const struct runtime_item *leave, struct decoded_sample *out);
