/* Builds batches in the format of schema/wire.md. One thread at a time.
 *
 * A batch is first open: samples are appended to its columns, and a table gets a row when a sample
 * first refers to it. The batch is then closed, and finally sealed, which compresses it. Sealing
 * normally follows at once. But if the batch refers to a file that is still being hashed, it waits
 * in a queue until the file's id is known, while new samples go into the next batch. */
#pragma once
#include <zstd.h>

#include "agent/encode/batch.h"
#include "agent/model/plan.h"
#include "agent/runtimes/jit.h"
#include "agent/runtimes/kernel_functions.h"

/* A table whose rows are encoded as they are added. */
struct batch_table {
    struct buffer rows;
    struct map row_by_key; /* Values are row numbers + 1. */
};

/* A thread's row in the open batch, and the state that its next sample is encoded against. */
struct batch_thread {
    uint32_t row;
    uint64_t last_stack_end;
};

/* A batch that is open or closed, but not yet sealed. */
struct batch_draft {
    struct batch *batch; /* It has no body yet. */
    struct buffer columns[WIRE_COLUMN_COUNT];

    /* Private. */
    ARRAY(struct binary_row) binary_rows;
    size_t binary_row_bytes; /* An estimate of their encoded size. */
    struct buffer head;      /* Once it is closed: the body up to the table of binaries. */
    int64_t deadline_ms;     /* Once it is closed: when it stops waiting for hashes. */
};

struct batch_writer {
    const struct plan *plan;
    struct batch_draft open;
    uint64_t last_weights[WIRE_MAX_EVENTS];
    uint64_t sample_time_ns; /* Generated code gets the name that it had at this time. */

    /* Private. */
    struct system *system;
    struct binaries *binaries;
    struct jit *jit;
    struct kernel_functions *kernel_functions;
    struct batch_table process_table, thread_table;
    ARRAY(struct batch_thread) threads;
    struct map binary_row_by_key;                    /* Values are row numbers + 1. */
    struct map address_indexes[CODE_KIND_COUNT + 1]; /* Values are indexes + 1. */
    uint32_t address_count;
    ARRAY(struct batch_draft) closed; /* Oldest first. */
    size_t closed_bytes;
    ZSTD_CCtx *compressor;
};

/* Borrows all arguments. jit is NULL if the samples come from a recording. */
void batch_writer_init(struct batch_writer *writer, const struct plan *plan, struct system *system,
                       struct binaries *binaries, struct jit *jit,
                       struct kernel_functions *kernel_functions);
void batch_writer_deinit(struct batch_writer *writer);

/* Returns the thread's row, which is valid until the next call. */
struct batch_thread *batch_writer_thread(struct batch_writer *writer, const struct thread *thread,
                                         enum thread_state state);

/* These functions return the index of a code address in the open batch, and add the address if it
 * is new. mapping is NULL if nothing is mapped at the address. The last function is for an address
 * that is known to lie outside the kernel's image and its modules. */
uint32_t batch_writer_user_address(struct batch_writer *writer, const struct process *process,
                                   const struct mapping *mapping, uint64_t runtime_addr);
uint32_t batch_writer_kernel_address(struct batch_writer *writer, uint64_t runtime_addr);
uint32_t batch_writer_other_kernel_address(struct batch_writer *writer, uint64_t runtime_addr);

/* Returns the approximate size of the open batch before compression. */
size_t batch_writer_bytes(const struct batch_writer *writer);

/* Closes the open batch, which covers the given Unix times, and opens an empty one. */
void batch_writer_close(struct batch_writer *writer, int64_t start_ms, int64_t end_ms);

static inline bool batch_writer_has_closed(const struct batch_writer *writer)
{
    return writer->closed.count > 0;
}

/* Seals the oldest closed batch and hands it over. Returns NULL if there is none. If that batch
 * still needs a hash, this function waits when may_block is set, and returns NULL otherwise. */
struct batch *batch_writer_seal(struct batch_writer *writer, bool may_block);
