/* Decides when each parked batch goes back to the workers: when its binaries have come or been
 * given up, at its deadline, or when the directory is over budget. For the event loop's thread. */
#pragma once
#include "collector/ingest/workers.h"

struct parking;

/* Takes over the batches that an earlier run left. */
struct parking *parking_create(struct store *store, struct catalog *catalog, const char *dir,
                               int64_t max_wait_ms, struct error *err);
void parking_destroy(struct parking *parking); /* Accepts NULL. */

/* Call with every finished task. */
void parking_note(struct parking *parking, const struct task *task);
/* Calls submit with a new task for each batch that is due, a few at a time. */
void parking_release(struct parking *parking, void (*submit)(void *context, struct task *task),
                     void *context);
size_t parking_count(const struct parking *parking);
