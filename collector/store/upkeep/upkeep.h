/* Holds the store to its policy: decides what to roll up, drop, sweep or vacuum next, and logs what
 * was dropped. It belongs to the writer's thread, which calls it between transactions. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/write/sample_writer.h"

struct upkeep;

/* Copies the settings and borrows the rest. */
struct upkeep *upkeep_create(struct db *db, struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings);
void upkeep_destroy(struct upkeep *upkeep); /* Accepts NULL. */

int64_t upkeep_due_ms(const struct upkeep *upkeep); /* When to step, by the monotonic clock. */
/* Runs one bounded transaction. If that fails it changes nothing, and is tried again later. */
bool upkeep_step(struct upkeep *upkeep, struct error *err);
