/* Stores an unwound batch: its samples, the time that it covers, its counts of lost samples, and
 * the description of its host. Only the writer thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/block_table.h"
#include "collector/store/tables/dimensions.h"
#include "collector/store/tables/location_table.h"
#include "collector/store/tables/stack_table.h"

struct sample_writer {
    struct db *db;
    int64_t resolution_s;
    /* These tables cache row ids, so all code that writes or deletes rows goes through them. */
    struct dimensions dimensions;
    struct function_table functions;
    struct location_table locations;
    struct stack_table *stacks;
    struct block_table blocks;

    /* Upkeep needs the space that the summary's next step frees by deleting stacks. */
    bool awaits_summary;
    bool has_garbage; /* Some rows may have become unused since the sweeper last started. */

    /* What the open transaction adds to each block. */
    ARRAY(struct block) additions;
    struct map addition_numbers; /* Maps a block's key to its index in `additions` plus one. */
    size_t buffered_rows;

    /* The remaining fields describe the batch that is being added. */
    const struct sample_batch *batch;
    int64_t host_id, start_time;
    ARRAY(int64_t) event_ids;
    struct map series_ids; /* Maps a thread's index and an event's index to a series id. */
    /* For each event, the time that earlier batches of the host have covered. */
    struct intervals *known_times;

    struct map logged; /* Maps a host's id and a topic to when it was last logged. */
};

/* Borrows db. The writer must not move. */
void sample_writer_init(struct sample_writer *writer, struct db *db, int64_t resolution_s);
void sample_writer_deinit(struct sample_writer *writer);

/* Stores the batch. Its blocks are buffered until sample_writer_flush, so that they can be merged
 * with those of later batches. */
void sample_writer_add(struct sample_writer *writer, const struct wire_uuid *run,
                       const struct sample_batch *batch);
/* Sets host_id and event_ids for the batch, as sample_writer_add does too. */
void sample_writer_find_ids(struct sample_writer *writer, const struct sample_batch *batch);

enum log_topic {
    LOG_SAMPLED_TWICE,
    LOG_UNKNOWN_OVERLAP,
    LOG_IMPORTED_OVERLAP,
};

/* Returns whether to log the topic for the current batch's host, which is due once an hour. */
bool sample_writer_may_log(struct sample_writer *writer, enum log_topic topic);

/* Returns whether so many rows are buffered that the transaction should end. */
bool sample_writer_is_full(const struct sample_writer *writer);
/* Writes the buffered rows. Call it before ending any transaction, even a failed one. Returns
 * whether the transaction added locations. */
bool sample_writer_flush(struct sample_writer *writer);
/* Discards the cached ids that a rollback has made invalid. */
void sample_writer_forget(struct sample_writer *writer);
