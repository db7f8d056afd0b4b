/* Tracks the runs of each host's agents. It tells a host that died from one whose agents finished,
 * and says how a run stands to the others on its host. Only the writer thread calls this, inside a
 * transaction, and only for the batches of live agents. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* Updates _runs and _hosts.running_seen for a batch whose samples have just been added. */
void agent_runs_note(struct db *db, int64_t host_id, const struct wire_uuid *run,
                     const struct sample_batch *batch);

struct other_runs {
    /* Some run that had not ended before the batch began sends a boot id and the batch has none,
     * or the other way round. */
    bool has_other_kind;
    /* Some run has sampled in the batch's time, and neither it nor the batch has a boot id. */
    bool has_unknown_overlap;
    /* If the batch is from a closer look, the labels of the agent that samples the whole host at
     * that time. Otherwise NULL. */
    char *host_labels;
};

void other_runs_deinit(struct other_runs *others);
struct other_runs agent_runs_compare(struct db *db, int64_t host_id, const struct wire_uuid *run,
                                     const struct sample_batch *batch);

/* Returns whether a closer look at some of the batch's processes should soon send a batch for some
 * of the same time. A run looks closer if its target is narrower, or as narrow and it started
 * later. */
bool agent_runs_expect_closer_look(struct db *db, const struct wire_uuid *run,
                                   const struct sample_batch *batch);
