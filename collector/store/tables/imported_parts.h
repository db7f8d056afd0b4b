/* Remembers which samples of each recording are stored, so that copies of it that end at different
 * points add each sample once. Only the writer thread calls this, inside a transaction. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* A batch with only what the store lacked. It owns its samples, stacks and losses, and borrows the
 * rest. */
struct unseen {
    struct sample_batch batch;
};

void unseen_deinit(struct unseen *unseen);

/* Records the samples and losses of an imported batch as stored, and fills a zeroed `unseen`.
 * is_repeated says that the batch's id was received before. Returns false if nothing is to add. */
bool imported_parts_add(struct db *db, const struct batch_id *id, bool is_repeated,
                        const struct sample_batch *batch, struct unseen *unseen);
/* Forgets a limited number of parts from before the cutoff. Returns whether it deleted any. */
bool imported_parts_expire(struct db *db, int64_t cutoff);
