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

/* Set the first two fields, which are borrowed, and zero the rest. */
struct sweeper {
    struct db *db;
    struct sample_writer *writer;
    int64_t next_page; /* The next page of stacks to consider for repacking. */
    size_t table;      /* The index of the table that is being swept. */
    struct map used;   /* A sparse bit set, which maps id / 64 to one bit for each of 64 ids. */
    int64_t marked_id, swept_id; /* The last referring row and the last swept row that were read. */
    int64_t pass; /* The number of this pass, or 0 until the marking of names begins. */
};

/* Frees the marks, and makes the next step start a new pass. Call it after a pass or a rollback. */
void sweeper_reset(struct sweeper *sweeper);
/* Does one step, and returns false when the pass is complete. */
bool sweeper_step(struct sweeper *sweeper);
