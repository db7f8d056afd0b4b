/* Holds a batch back while a closer look at the same time is on its way.
 *
 * Of two agents' samples of a process, the store keeps those that it gets first (tables/claims.h).
 * They should be those of the agent that was started for that process, with its rate and its
 * labels. A held batch is not acknowledged, so its agent still has it. No total depends on the
 * holding, which can therefore end at any time. Only the writer thread uses it. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/store.h"

/* A zeroed struct is empty. */
struct held_jobs {
    ARRAY(struct held_job {
        struct store_job *job;
        int64_t until_ms; /* On the monotonic clock. */
    })
    list; /* In order of arrival. */
    size_t bytes;
};

/* Returns whether it has taken the job. Call it inside a transaction, before applying the job. */
bool held_jobs_take(struct held_jobs *held, struct db *db, struct store_job *job);
/* Removes and returns a job that need not wait any longer, now that this batch is stored, or else
 * NULL. Call it inside a transaction. */
struct store_job *held_jobs_after(struct held_jobs *held, struct db *db,
                                  const struct sample_batch *stored);
/* Returns when the next job's time is up, or INT64_MAX if none is held. */
int64_t held_jobs_due_ms(const struct held_jobs *held);
/* Removes and returns that job, which must exist. */
struct store_job *held_jobs_release_next(struct held_jobs *held);
