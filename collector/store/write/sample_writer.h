/* Stores unwound batches: their samples, coverage, losses and host. It belongs to the writer's
 * thread, and works inside its transactions. */
#pragma once
#include "collector/store/write/dimensions.h"
#include "collector/store/write/stack_table.h"

/* Ends an insert into _coverage. */
#define COVERAGE_UPSERT                                                                    \
    " ON CONFLICT DO UPDATE SET hz = excluded.hz,"                                         \
    " first_ms = min(first_ms, excluded.first_ms), end_ms = max(end_ms, excluded.end_ms)," \
    " watched_ms = min(watched_ms + excluded.watched_ms,"                                  \
    "  max(max(end_ms, excluded.end_ms) - min(first_ms, excluded.first_ms), 0)), " DB_ADD( \
        "sampled")

struct sample_writer;

/* Borrows db, and reads from it. */
struct sample_writer *sample_writer_create(struct db *db, int64_t resolution_s);
void sample_writer_destroy(struct sample_writer *writer); /* Accepts NULL. */

/* Holds some rows back, to merge them with those of later batches. */
void sample_writer_add(struct sample_writer *writer, const struct sample_batch *batch);
/* Whether what is held back has reached its budget. */
bool sample_writer_is_full(const struct sample_writer *writer);
/* Call before ending a transaction, even a failed one. Returns whether it added locations. */
bool sample_writer_flush(struct sample_writer *writer);
/* Call after a rollback. */
void sample_writer_forget(struct sample_writer *writer);

/* Whoever deletes rows goes through these, which remember ids. */
struct dimensions *sample_writer_dimensions(struct sample_writer *writer);
struct stack_table *sample_writer_stacks(struct sample_writer *writer);
