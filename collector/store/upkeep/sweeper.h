/* Deletes the locations, function names, source files, series and workloads that no stored sample
 * uses. Only the writer thread uses it, in transactions that store no batches.
 *
 * Reference counts would cost a write for each frame of every new stack, so this is a
 * mark-and-sweep garbage collector. A pass runs in small steps, and batches are stored between the
 * steps. That is safe because rows of _stacks and _blocks never change and their ids only rise:
 * each step first marks what the newest rows refer to, so whatever is still unmarked is unused.
 * Frames do change, so a name is also stamped with the pass's number when a frame starts to use
 * it. */
#pragma once
#include "collector/store/tables/sample_writer.h"

/* Set the first two fields, which are borrowed, and zero the rest. */
struct sweeper {
    struct db *db;
    struct sample_writer *writer;
    int64_t next_page; /* The next page of stacks to consider for repacking. */
    size_t table;      /* The index of the table that is being swept. */
    struct map used;   /* A sparse bit set, which maps id / 64 to one bit for each of 64 ids. */
    /* The ids of the last row read for marking, and of the last row considered for deletion. */
    int64_t marked_id, swept_id;
    int64_t pass; /* The number of this mark-and-sweep pass, or 0 until it marks functions. */
};

/* Frees the marks, and makes the next step start a new pass. Call it after a pass or a rollback. */
void sweeper_reset(struct sweeper *sweeper);
/* Does one short step of the mark-and-sweep pass, and returns false when the pass is complete. */
bool sweeper_step(struct sweeper *sweeper);
