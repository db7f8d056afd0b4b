/* Tracks which agents should still be sending, so that a host that died differs from one whose
 * agents finished. Only the writer thread calls this, inside a transaction. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* Updates _runs and _hosts.running_seen for a live batch whose samples have just been added. */
void agent_runs_note(struct db *db, const struct batch_id *id, const struct sample_batch *batch);
