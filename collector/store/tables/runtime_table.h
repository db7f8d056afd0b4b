/* Keeps _runtimes, which says what runtimes each host has sampled and whether their frames could be
 * read. Call these functions inside a transaction.
 *
 * A runtime is known by its host, name, version and path. Its problem is that of the batch that
 * arrived last, and its counts start again whenever the problem changes. They therefore describe
 * its present state, and a cured problem leaves no trace in them. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* Adds the batch's runtimes. A host keeps the WIRE_MAX_RUNTIMES that were seen last. */
void runtime_table_add(struct db *db, int64_t host_id, const struct sample_batch *batch);
/* Deletes some runtimes that were last seen before the cutoff. Returns whether there were any. */
bool runtime_table_expire(struct db *db, int64_t cutoff);
