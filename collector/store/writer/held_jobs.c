#include "collector/store/writer/held_jobs.h"

#include "collector/store/tables/agent_runs.h"
#include "shared/base/clock.h"

/* This is more than an agent's usual flush interval, and less than its wait for an
 * acknowledgement. */
#define MAX_HOLD_MS 12000
/* Held batches count against the queue of unwound batches, of which this is a sixth. */
#define MAX_HELD_BYTES (8 * MIB)

static size_t estimate_bytes(const struct sample_batch *batch)
{
    return 16 * KIB + batch->samples.count * 256 +
           batch->branches.count * sizeof *batch->branches.items +
           batch->stack_locations.count * sizeof *batch->stack_locations.items;
}

static bool is_same_run(const struct store_job *a, const struct store_job *b)
{
    return memcmp(&a->id.run, &b->id.run, sizeof a->id.run) == 0;
}

bool held_jobs_take(struct held_jobs *held, struct db *db, struct store_job *job)
{
    bool has_samples = job->kind == STORE_JOB_SAMPLES || job->kind == STORE_JOB_UNPARK;
    if ((!has_samples && job->kind != STORE_JOB_PARK) || !job->batch || job->batch->imported)
        return false;
    /* An agent that has finished is waiting to exit. */
    if (job->batch->is_last) {
        ARRAY_EACH (earlier, held->list)
            if (is_same_run(earlier->job, job))
                earlier->until_ms = 0;
        return false;
    }
    size_t bytes = estimate_bytes(job->batch);
    if (!has_samples || held->bytes + bytes > MAX_HELD_BYTES ||
        !agent_runs_expect_closer_look(db, &job->id.run, job->batch))
        return false;
    ARRAY_PUSH(held->list, (struct held_job){job, clock_monotonic_ms() + MAX_HOLD_MS});
    held->bytes += bytes;
    return true;
}

static struct store_job *release(struct held_jobs *held, struct held_job *entry)
{
    struct store_job *job = entry->job;
    held->bytes -= estimate_bytes(job->batch);
    held->list.count--;
    memmove(entry, entry + 1,
            (size_t)(held->list.items + held->list.count - entry) * sizeof *entry);
    return job;
}

struct store_job *held_jobs_after(struct held_jobs *held, struct db *db,
                                  const struct sample_batch *stored)
{
    ARRAY_EACH (entry, held->list) {
        const struct store_job *job = entry->job;
        if (strcmp(job->batch->host.name, stored->host.name) == 0 &&
            !agent_runs_expect_closer_look(db, &job->id.run, job->batch))
            return release(held, entry);
    }
    return NULL;
}

struct store_job *held_jobs_release_next(struct held_jobs *held)
{
    struct held_job *next = held->list.items;
    for (int64_t due_ms = held_jobs_due_ms(held); next->until_ms != due_ms;)
        next++;
    return release(held, next);
}

int64_t held_jobs_due_ms(const struct held_jobs *held)
{
    int64_t due_ms = INT64_MAX;
    ARRAY_EACH (entry, held->list)
        due_ms = MIN(due_ms, entry->until_ms);
    return due_ms;
}
