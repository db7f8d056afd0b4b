/* Stores an unwound batch: its samples, coverage and losses, and the description of its host. Only
 * the writer thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/dimensions.h"
#include "collector/store/tables/stack_table.h"

/* The end of an INSERT into _coverage that merges the new row into an existing one. Batches may
 * overlap in time, so watched_ms is capped at the length of the combined range. */
#define COVERAGE_UPSERT                                                                    \
    " ON CONFLICT DO UPDATE SET hz = excluded.hz,"                                         \
    " first_ms = min(first_ms, excluded.first_ms), end_ms = max(end_ms, excluded.end_ms)," \
    " watched_ms = min(watched_ms + excluded.watched_ms,"                                  \
    "  max(max(end_ms, excluded.end_ms) - min(first_ms, excluded.first_ms), 0)), " DB_ADD( \
        "sampled")

struct sample_writer;

/* Borrows db, and reads the newest stacks from it to fill its cache. */
struct sample_writer *sample_writer_create(struct db *db, int64_t resolution_s);
void sample_writer_destroy(struct sample_writer *writer); /* Accepts NULL. */

/* Stores the batch. Its rows for _samples and _totals are buffered until sample_writer_flush, so
 * that they can be merged with the rows of later batches. */
void sample_writer_add(struct sample_writer *writer, const struct sample_batch *batch);
/* Returns whether the buffered rows have reached their limit, so that the transaction should
 * end. */
bool sample_writer_is_full(const struct sample_writer *writer);
/* Writes the buffered rows. Call it before ending any transaction, even a failed one. Returns
 * whether the transaction added locations. */
bool sample_writer_flush(struct sample_writer *writer);
/* Discards the cached ids that a rollback has made invalid. */
void sample_writer_forget(struct sample_writer *writer);

/* These return the parts that cache ids. Code that deletes rows must go through them, to keep the
 * caches right. */
struct dimensions *sample_writer_dimensions(struct sample_writer *writer);
struct stack_table *sample_writer_stacks(struct sample_writer *writer);
