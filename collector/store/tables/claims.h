/* Makes a process's time count once when several agents sample it. docs/totals.md describes this
 * for users. Only the writer thread calls these functions, inside a transaction.
 *
 * A stored batch leaves *claims* in _claims: this run of an agent has accounted for these processes
 * in this interval. A later batch of another run loses the samples that fall under a claim, and
 * they are counted with the reason LOSS_SAMPLED_TWICE. Stored samples never change, so rollups,
 * thinning and forwarding need not know of this, and the total does not depend on which batch comes
 * first. (writer/held_jobs.h arranges that it is normally that of the closer look.)
 *
 * An agent of a host or a cgroup claims all of it, and not only the processes that it happened to
 * sample. Otherwise a process with less than a sample a batch would count nearly twice.
 *
 * A sample is dated only to the second, and agents start and stop within seconds. A claim on part
 * of a second therefore lists the weight that was stored for each process, and a batch that covers
 * more of that second keeps only what it has beyond that weight. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* Set these for the batch of a live agent. */
struct claimant {
    struct db *db;
    int64_t host_id;
    const int64_t *event_ids; /* For each event of the batch. */
    const struct wire_uuid *run;
    /* The host has both agents that send no boot id and agents that do. They can be compared only
     * by their lists of processes, so every claim gets one. */
    bool has_mixed_agents;
};

/* A copy of a batch with other samples and losses, and with yielded_times. It borrows everything
 * else. */
struct unclaimed {
    struct sample_batch batch;
    uint64_t dropped_samples;
    uint32_t example; /* The index of a process that lost samples. */
};

void unclaimed_deinit(struct unclaimed *unclaimed); /* Accepts a zeroed struct. */

/* Returns the batch itself if no other run has claimed any of its time. Otherwise it fills
 * *unclaimed with what is left to store, and returns the batch in that. */
const struct sample_batch *claims_subtract(const struct claimant *claimant,
                                           const struct sample_batch *batch,
                                           struct unclaimed *unclaimed);
/* Records the claims of a batch that claims_subtract returned. */
void claims_add(const struct claimant *claimant, const struct sample_batch *batch);
/* Deletes the claims that end by this time, once its samples are deleted. */
void claims_expire(struct db *db, int64_t until_ms);

/* Returns whether the latest claims of a run are on any process of the batch. */
bool claims_share_process(struct db *db, int64_t host_id, const struct wire_uuid *run,
                          const struct sample_batch *batch);
