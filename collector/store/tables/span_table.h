/* Keeps _spans, which says to the millisecond when each host was sampled, and under which labels.
 * Reports divide by these times. Only the writer thread uses it, inside transactions.
 *
 * An agent's labels exist for all the time that its batches cover, so batches that touch become one
 * span. The labels of a process are seen only in its samples. They get one span for each run of an
 * agent, from the second of their first sample to that of their last. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/tables/dimensions.h"

/* Adds the time that a batch covers for one of its events, which `event` indexes.
 * Fills `known` with the part of that time that other batches of live agents have covered.
 * Returns whether an import and a live agent both cover some of it. */
bool span_table_add(struct db *db, int64_t host_id, int64_t event_id,
                    const struct sample_batch *batch, size_t event, struct intervals *known);
/* Does the same for the labels of the batch's processes. event_ids has an id for each event. */
void span_table_add_processes(struct db *db, int64_t host_id, const int64_t *event_ids,
                              const struct sample_batch *batch, const struct wire_uuid *run);

/* Gives each block that has no span one with unknown labels, after a migration or a repair. */
void span_table_complete(struct db *db);
/* Deletes the spans that have no bucket left, now that this one is deleted. */
void span_table_expire(struct db *db, const struct bucket *deleted);
