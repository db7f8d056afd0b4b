/* The tables and columns of the batch being filled, as schema/wire.md lays them out. Rows are added
 * when a sample first refers to them. One thread at a time. */
#pragma once
#include <zstd.h>

#include "agent/encode/batch.h"
#include "agent/model/plan.h"
#include "agent/process/tracker.h"
#include "agent/runtimes/jit.h"
#include "agent/runtimes/kernel_functions.h"

struct batch_table {
    struct buffer rows;
    struct map row_by_key; /* Row numbers + 1. */
};

/* What later samples of a thread are encoded against. */
struct batch_thread {
    uint32_t row;
    uint64_t last_stack_end;
};

struct batch_writer {
    const struct plan *plan;
    struct binaries *binaries;
    struct batch *batch; /* Without its body. */
    struct buffer columns[WIRE_COLUMN_COUNT];
    uint64_t last_weights[WIRE_MAX_EVENTS];

    /* For naming generated code. The owner sets these, and keeps the time at the sample's. */
    struct system *system;
    struct jit *jit; /* NULL unless the processes are running. */
    struct kernel_functions *kernel_functions;
    uint64_t time_ns;

    /* Private. */
    struct batch_table process_table, thread_table, binary_table;
    ARRAY(struct batch_thread) threads;
    struct map address_indexes; /* Indexes + 1. */
    struct buffer packed;
    ZSTD_CCtx *compressor;
};

/* Borrows plan and binaries. */
void batch_writer_init(struct batch_writer *writer, const struct plan *plan,
                       struct binaries *binaries);
void batch_writer_deinit(struct batch_writer *writer);

/* Valid until the next call. */
struct batch_thread *batch_writer_thread(struct batch_writer *writer, const struct thread *thread,
                                         enum thread_state state);

/* These return an address's index. A NULL mapping or binary stands for an unmapped address. */
uint32_t batch_writer_user_address(struct batch_writer *writer, const struct process *process,
                                   const struct mapping *mapping, uint64_t runtime_addr);
uint32_t batch_writer_kernel_address(struct batch_writer *writer, struct binary *binary,
                                     uint64_t offset);

/* Before compression. */
size_t batch_writer_bytes(const struct batch_writer *writer);

/* True if sealing would have to wait for a binary's id. */
bool batch_writer_awaits_id(const struct batch_writer *writer);

/* Hands over the batch, which covers those Unix times, and starts an empty one. */
struct batch *batch_writer_seal(struct batch_writer *writer, int64_t start_ms, int64_t end_ms);
