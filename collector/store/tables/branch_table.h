/* Counts taken branches in _branch_hours and _branches.
 *
 * One sample has up to 32 branches, so they are not filed under series and buckets. They are added
 * up for each binary and hour over all hosts, which keeps their size independent of the fleet's.
 * An hour is deleted with its last samples, by a trigger, or earlier if the table is full. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

#define BRANCH_HOUR_S 3600

/* Adds the branches of the batch's samples. Only the writer thread calls it, in a transaction. */
void branch_table_add(struct db *db, const struct sample_batch *batch);
