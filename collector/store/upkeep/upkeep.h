/* Enforces the retention, the rollups and --max-size. It decides what to merge, delete or vacuum
 * next, and logs what was deleted. The writer thread calls it between its other transactions. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/sample_writer.h"

struct upkeep;

/* Copies the settings and borrows the other arguments. Call it outside a transaction. */
struct upkeep *upkeep_create(struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings);
void upkeep_destroy(struct upkeep *upkeep); /* Accepts NULL. */

/* Returns when the next step is due, by the monotonic clock. */
int64_t upkeep_due_ms(const struct upkeep *upkeep);
/* Runs one short transaction. If it fails, the database is unchanged and a later step retries. */
bool upkeep_step(struct upkeep *upkeep, struct error *err);
