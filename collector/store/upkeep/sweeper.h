/* Deletes the locations, function names, source files, series and workloads that no stored sample
 * uses. Only the writer thread uses it, in transactions that store no batches.
 *
 * Reference counts would cost a write for each frame of every new stack, so this is a
 * mark-and-sweep collector. A pass runs in small steps, and batches are stored between the steps.
 * That is safe because stacks and blocks never change and their ids only rise: each step first
 * marks what the newest rows refer to, so whatever is still unmarked is unused. Frames do change,
 * so a name is also stamped with the number of the pass whenever a frame takes it. */
#pragma once
#include "collector/store/tables/sample_writer.h"

struct sweeper;

/* Starts a pass. Borrows both arguments. */
struct sweeper *sweeper_create(struct db *db, struct sample_writer *writer);
void sweeper_destroy(struct sweeper *sweeper); /* Accepts NULL. */

/* Does one step, and returns false when the pass is complete. After a rollback, destroy the sweeper
 * and start a new pass. */
bool sweeper_step(struct sweeper *sweeper);
