/* Stores unwound batches: their samples, coverage, losses and host. It belongs to the writer's
 * thread, and works inside its transactions. */
#pragma once
#include "collector/store/db.h"
#include "collector/store/model.h"

struct sample_writer;

/* Borrows db, and reads from it. */
struct sample_writer *sample_writer_create(struct db *db, int64_t resolution_s);
void sample_writer_destroy(struct sample_writer *writer); /* Accepts NULL. */

/* Holds some rows back, to merge them with those of later batches. */
void sample_writer_add(struct sample_writer *writer, const struct unwound_batch *batch);
/* Whether what is held back has reached its budget. */
bool sample_writer_is_full(const struct sample_writer *writer);
/* Call before ending a transaction, even a failed one. Returns whether it added locations. */
bool sample_writer_flush(struct sample_writer *writer);
/* Call after a rollback. */
void sample_writer_forget(struct sample_writer *writer);
