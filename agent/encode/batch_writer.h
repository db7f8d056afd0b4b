/* Builds batches in the format of schema/wire.md. One thread at a time.
 *
 * A batch is first open: samples are appended to its columns, and a table gets a row when a sample
 * first refers to it. The batch is then closed, and finally sealed, which compresses it. Sealing
 * normally follows at once. But if the batch refers to a file that is still being hashed, it waits
 * in a queue until the file's id is known, while new samples go into the next batch. */
#pragma once
#include <zstd.h>

#include "agent/encode/code_table.h"
#include "agent/encode/origins.h"
#include "agent/encode/scrub.h"
#include "agent/process/identity.h"

/* A table whose rows are encoded as they are added. */
struct batch_table {
    struct buffer rows;
    struct map row_by_key; /* Values are row numbers + 1. */
};

/* A batch that is being filled, or is closed to new samples but not yet compressed. */
struct batch_draft {
    struct batch *batch; /* It has no body yet. */
    struct buffer columns[WIRE_COLUMN_COUNT];
    struct binary_rows binary_rows; /* Set on closing. */
    struct buffer head;  /* Set on closing: the encoded body before the table of binaries. */
    int64_t deadline_ms; /* Set on closing: when to stop waiting for files to be hashed. */
};

struct batch_writer {
    struct batch_draft open;
    ARRAY(struct batch_draft) closed; /* Oldest first. */
    struct code_table code;           /* Of the open batch. */
    struct origins *origins;          /* Borrowed. NULL unless the samples are imported. */
    bool is_finishing;                /* The open batch is the last of the agent's run. */
    /* By event, the highest rate at which a boost took samples of the open batch, or 0. */
    uint32_t boosted_hz[WIRE_MAX_EVENTS];

    /* Private. */
    const struct plan *plan;
    struct binaries *binaries;
    struct identities identities;
    uint64_t last_weights[WIRE_MAX_EVENTS];
    struct batch_table process_table, thread_table;
    ARRAY(uint64_t) last_stack_ends; /* By thread row: where its last stack ended. */
    size_t closed_bytes;
    ZSTD_CCtx *compressor;
};

/* Borrows all arguments. */
void batch_writer_init(struct batch_writer *writer, const struct plan *plan, struct system *system,
                       struct binaries *binaries);
void batch_writer_deinit(struct batch_writer *writer);

/* Appends a sample to the open batch. Every value in it is sent, since scrub_sample has removed
 * what must stay private. event is an index into the plan's events, and second counts from the
 * start of the batch. */
void batch_writer_add(struct batch_writer *writer, const struct scrubbed_sample *sample,
                      uint32_t event, uint64_t second, const struct thread *thread,
                      enum thread_state state);

/* Returns the approximate size of the open batch before compression. */
size_t batch_writer_bytes(const struct batch_writer *writer);

/* Closes the open batch, which covers the given Unix times, and opens an empty one. */
void batch_writer_close(struct batch_writer *writer, int64_t start_ms, int64_t end_ms);

/* Compresses the oldest closed batch, and returns it for the caller to own, or NULL if there is
 * none. If one of its files is still being hashed, this function waits when may_block is set, and
 * returns NULL otherwise. */
struct batch *batch_writer_seal(struct batch_writer *writer, bool may_block);
