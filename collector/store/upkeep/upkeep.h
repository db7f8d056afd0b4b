/* Enforces the retention, the rollups, thinning and --max-size. It decides what to merge, delete or
 * vacuum next, and logs what was deleted. The writer thread calls it between its other
 * transactions. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/summary/summary.h"
#include "collector/store/tables/sample_writer.h"
#include "collector/store/upkeep/clock_guard.h"
#include "collector/store/upkeep/write_guard.h"

struct upkeep;

/* What protects every store, also one without upkeep. The writer owns it. */
struct guards {
    struct warnings warnings;
    struct clock_guard clock;
    struct wal_guard wal;
    struct write_guard write;
};

/* Copies the settings and borrows the other arguments. Call it outside a transaction. */
struct upkeep *upkeep_create(struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings, struct guards *guards);
void upkeep_destroy(struct upkeep *upkeep); /* Accepts NULL. */

/* Looks after the clock and the disk. Call it between transactions, at least once a second. */
void upkeep_tend(struct upkeep *upkeep);
/* Warns if a write of any kind has failed because of a full disk or of damage. */
void upkeep_note_failure(struct upkeep *upkeep, const struct error *err);

/* Returns when the next step is due, by the monotonic clock. */
int64_t upkeep_due_ms(const struct upkeep *upkeep);
/* Runs one short transaction. If it fails, the database is unchanged and a later step retries. */
bool upkeep_step(struct upkeep *upkeep, struct error *err);
/* Runs a step of the summary on a full disk, with the reserve of disk space released. The stacks of
 * deleted samples are freed only by such a step. Returns false and leaves err alone while deleting
 * still needs the reserve. */
bool upkeep_summarize_with_reserve(struct upkeep *upkeep, struct summary *summary,
                                   struct error *err);
