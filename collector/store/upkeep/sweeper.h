/* Deletes the locations, names, series and workloads that no stored sample uses. It belongs to the
 * writer's thread, and works inside transactions that hold no batches.
 *
 * Counting references would tax every new stack, so a pass marks and sweeps, in steps between which
 * batches are stored. Stacks and blocks never change and their ids only rise. Each step therefore
 * first marks from the rows that are new, and what is unmarked then is unused. */
#pragma once
#include "collector/store/write/sample_writer.h"

struct sweeper;

/* Begins a pass. Borrows both. */
struct sweeper *sweeper_create(struct db *db, struct sample_writer *writer);
void sweeper_destroy(struct sweeper *sweeper); /* Accepts NULL. */

/* Returns false when the pass is complete. After a rollback, begin another. */
bool sweeper_step(struct sweeper *sweeper);
