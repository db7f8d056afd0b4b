/* Stores an unwound batch: its samples, the time that it covers, its counts of lost samples, and
 * the description of its host. Only the writer thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/dimensions.h"
#include "collector/store/tables/sample_rows.h"
#include "collector/store/tables/stack_table.h"

/* The end of an INSERT into _coverage that merges the new row into an existing one. Batches may
 * overlap in time, so watched_ms is capped at the length of the combined range. */
#define COVERAGE_UPSERT                                                                    \
    " ON CONFLICT DO UPDATE SET hz = excluded.hz,"                                         \
    " first_ms = min(first_ms, excluded.first_ms), end_ms = max(end_ms, excluded.end_ms)," \
    " watched_ms = min(watched_ms + excluded.watched_ms,"                                  \
    "  max(max(end_ms, excluded.end_ms) - min(first_ms, excluded.first_ms), 0)), " DB_ADD( \
        "sampled")

struct sample_writer {
    struct db *db;
    int64_t resolution_s;
    /* `dimensions` and `stacks` cache row ids, so code that deletes rows must go through them. */
    struct dimensions dimensions;
    struct stack_table *stacks;
    struct sample_rows buffered;

    /* The remaining fields describe the batch that is being added. */
    const struct sample_batch *batch;
    int64_t host_id, start_time;
    bool is_forwarded;
    ARRAY(int64_t) event_ids;
    struct map series_ids; /* Maps a thread's index and an event's index to a series id. */
    /* In these rows the bucket key counts from the batch's first bucket, and the event key is an
     * index into the batch's events. */
    struct sample_rows rows;
    struct buffer block;
};

/* Borrows db, and reads the newest stacks from it to fill its cache. */
void sample_writer_init(struct sample_writer *writer, struct db *db, int64_t resolution_s);
void sample_writer_deinit(struct sample_writer *writer);

/* Stores the batch. Its rows for _samples and _totals are buffered until sample_writer_flush, so
 * that they can be merged with the rows of later batches. */
void sample_writer_add(struct sample_writer *writer, const struct sample_batch *batch);
/* Returns whether so many rows are buffered that the transaction should end. */
bool sample_writer_is_full(const struct sample_writer *writer);
/* Writes the buffered rows. Call it before ending any transaction, even a failed one. Returns
 * whether the transaction added locations. */
bool sample_writer_flush(struct sample_writer *writer);
/* Discards the cached ids that a rollback has made invalid. */
void sample_writer_forget(struct sample_writer *writer);
