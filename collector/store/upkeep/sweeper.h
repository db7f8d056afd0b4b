/* Deletes the rows that no stored sample uses: what is left of deleted stacks, and locations,
 * functions, source files, series, workloads and events. Only the writer thread uses it, in
 * transactions that store no batches.
 *
 * Reference counts would cost a write for each frame of every new stack, so this is a
 * mark-and-sweep garbage collector. A pass runs in small steps, and batches are stored between the
 * steps. That is safe because rows of _stacks and _blocks never gain references and their ids only
 * rise: each step first marks what the newest rows refer to, so whatever is still unmarked is
 * unused. Frames do change, so function_table.c marks a function when something starts to use it.
 */
#pragma once
#include "collector/store/tables/sample_writer.h"

/* Set the first two fields, which are borrowed, and zero the rest. */
struct sweeper {
    struct db *db;
    struct sample_writer *writer;
    unsigned halvings; /* The caller may set this. Each one halves the size of a step. */
    size_t phase;
    struct map used, used_events; /* Sets of ids, as in tables/id_set.h. */
    /* The ids of the last row read for marking, and of the last row considered for deletion. */
    int64_t marked_id, swept_id;
    bool has_marked_functions, has_deleted_functions;
};

/* Frees the marks, and makes the next step start a new pass. Call it after a pass or a rollback. */
void sweeper_reset(struct sweeper *sweeper);
/* Does one short step of the mark-and-sweep pass, and returns false when the pass is complete. */
bool sweeper_step(struct sweeper *sweeper);
