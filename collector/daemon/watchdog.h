/* Looks for the faults that no stage can report itself: a writer or a forwarder that is stuck,
 * inspectors that cannot start, and damage in pages that nothing is using. It sets and clears their
 * warnings. */
#pragma once
#include <event2/event.h>

#include "collector/clickhouse/forwarder.h"
#include "collector/store/store.h"

/* Borrows its arguments, of which the forwarder may be NULL. Call both functions on the event
 * loop's thread. */
struct watchdog *watchdog_create(struct event_base *base, struct store *store,
                                 const struct forwarder *forwarder, const char *data_dir,
                                 struct error *err);
void watchdog_destroy(struct watchdog *watchdog); /* Accepts NULL. */
