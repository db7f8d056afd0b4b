#include "collector/store/tables/live_batch.h"

#include <inttypes.h>
#include <jansson.h>

#include "collector/store/tables/agent_runs.h"
#include "collector/store/tables/claims.h"
#include "collector/store/tables/runtime_table.h"
#include "shared/base/log.h"

/* A copy of a batch with more labels. It owns only its processes and its owned_names. */
struct relabelled {
    struct sample_batch batch;
};

static void relabelled_deinit(struct relabelled *relabelled)
{
    ARRAY_EACH (labels, relabelled->batch.owned_names)
        free(*labels);
    ARRAY_FREE(relabelled->batch.owned_names);
    ARRAY_FREE(relabelled->batch.processes);
}

static const char *merge_labels(struct sample_batch *owner, json_t *inherited, const char *own)
{
    json_auto_t *labels = json_loads(own, 0, NULL);
    json_object_update_missing(labels, inherited);
    char *text = json_dumps(labels, JSON_COMPACT | JSON_SORT_KEYS);
    return text ? ARRAY_PUSH(owner->owned_names, text) : own;
}

/* The samples of a closer look take the place of those of the host's agent. They get its labels
 * too, or a report on a region, say, would lack the process for that time. */
static const struct sample_batch *inherit_labels(const struct sample_batch *batch,
                                                 const char *host_labels,
                                                 struct relabelled *relabelled)
{
    json_auto_t *inherited = host_labels ? json_loads(host_labels, 0, NULL) : NULL;
    if (json_object_size(inherited) == 0)
        return batch;
    struct sample_batch *copy = &relabelled->batch;
    *copy = *batch;
    memset(&copy->processes, 0, sizeof copy->processes);
    memset(&copy->owned_names, 0, sizeof copy->owned_names);
    copy->labels = merge_labels(copy, inherited, batch->labels ?: "{}");
    ARRAY_EACH (process, batch->processes) {
        struct sampled_process changed = *process;
        changed.labels = process->labels == batch->labels
                             ? copy->labels
                             : merge_labels(copy, inherited, process->labels);
        ARRAY_PUSH(copy->processes, changed);
    }
    return copy;
}

uint64_t live_batch_add(struct sample_writer *writer, const struct wire_uuid *run,
                        const struct sample_batch *batch)
{
    struct db *db = writer->db;
    const char *host = batch->host.name;
    sample_writer_find_ids(writer, batch);
    int64_t host_id = writer->host_id;
    SCOPED(other_runs) others = agent_runs_compare(db, host_id, run, batch);
    struct claimant claimant = {db, host_id, writer->event_ids.items, run, others.has_other_kind};
    SCOPED(unclaimed) unclaimed = {0};
    batch = claims_subtract(&claimant, batch, &unclaimed);
    claims_add(&claimant, batch);
    agent_runs_note(db, host_id, run, batch);
    runtime_table_add(db, host_id, batch);
    SCOPED(relabelled) relabelled = {0};
    sample_writer_add(writer, run, inherit_labels(batch, others.host_labels, &relabelled));

    if (unclaimed.dropped_samples > 0 && sample_writer_may_log(writer, LOG_SAMPLED_TWICE)) {
        const struct sampled_process *process = &batch->processes.items[unclaimed.example];
        log_info("%s: two agents sample the same processes, such as %s (pid %" PRIu32 "); their "
                 "time counts once, and the surplus samples are listed as '" LOSS_SAMPLED_TWICE "'",
                 host, process->comm, process->pid);
    }
    if (others.has_unknown_overlap && sample_writer_may_log(writer, LOG_UNKNOWN_OVERLAP))
        log_info("%s: two agents sample at once, and are too old to say whether they see the "
                 "same processes; any that they share count twice, so upgrade them",
                 host);
    return unclaimed.dropped_samples;
}
