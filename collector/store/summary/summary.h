/* Keeps the *summary*: the sums of all stored samples by stack, by named stack and by function. The
 * hot_ views read it, and a stack whose sums reach zero is deleted. Only the writer thread uses it,
 * between its other transactions.
 *
 * Storing or deleting samples only appends to a log (sqlite/change_log.h). Every few seconds a step
 * takes the start of that log and adds it up, so a stack that was sampled many times is named once.
 * The step prefers to wait until the log's new locations have their names.
 *
 * If a location is named again after it was counted, its old names are kept in _old_names, and the
 * summary goes on using those. A *recount* then goes through the stacks in order of id, starting at
 * the first that can have such a location, and moves each one's sums from the old names to the new.
 * Locations that are named again during a recount join the next round, so a stack's names are
 * always known:
 *
 *     ahead of the recount:  those of the previous round, else of the open round, else the present
 *     behind it:             those of the open round, else the present
 *
 * A recount of all stacks also refills _hot_stacks when deletions have nearly emptied it.
 *
 * If a step meets a damaged page, the summary is *broken*: the log is discarded from then on, so
 * that it cannot fill the disk, and no stack is deleted. The summary also breaks if the writer
 * meets damage while it stores a batch (upkeep/damage.h). `farstack check --repair` rebuilds it. */
#pragma once
#include "collector/store/tables/sample_writer.h"

struct summary;

struct summary *summary_create(struct sample_writer *writer); /* Borrows the writer. */
void summary_destroy(struct summary *summary);                /* Accepts NULL. */

/* Looks for new work. Call it outside a transaction, after each that may have made some. */
void summary_look_for_work(struct summary *summary);
/* Returns when the next step is due, by the monotonic clock, or INT64_MAX if none is needed. */
int64_t summary_due_ms(const struct summary *summary);
/* Runs one short transaction. If it fails, the database is unchanged and a later step retries. */
bool summary_step(struct summary *summary, struct error *err);
/* Runs steps until the summary is exact, without waiting for names. It takes no further step after
 * deadline_ms on the monotonic clock, and summary_due_ms then tells that work is left. */
bool summary_finish_by(struct summary *summary, int64_t deadline_ms, struct error *err);

static inline bool summary_finish(struct summary *summary, struct error *err)
{
    return summary_finish_by(summary, INT64_MAX, err);
}
