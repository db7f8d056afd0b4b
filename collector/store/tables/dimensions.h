/* Finds the ids that a sample is stored under: its host, event, workload, series and bucket. Each
 * function creates the row if it does not exist. Only the writer thread calls them, inside a
 * transaction.
 *
 * A workload is a host with one combination of labels, cgroup, service, container, executable and
 * process name. A series is a workload with an event, a pid, a thread name and a thread state. A
 * bucket is an interval of time. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"
#include "shared/base/buffer.h"
#include "shared/base/id_cache.h"

struct dimensions {
    struct db *db; /* Borrowed. */
    struct id_cache ids;
    struct buffer key;
};

void dimensions_init(struct dimensions *dimensions, struct db *db);
void dimensions_deinit(struct dimensions *dimensions);
/* Empties the cache of ids. Call it after a rollback or a deletion, which can leave stale ids. */
void dimensions_forget(struct dimensions *dimensions);

int64_t dimensions_host(struct dimensions *dimensions, const char *name);
int64_t dimensions_event(struct dimensions *dimensions, const char *name);
int64_t dimensions_workload(struct dimensions *dimensions, int64_t host_id,
                            const struct sampled_process *process);
int64_t dimensions_series(struct dimensions *dimensions, int64_t workload_id, int64_t event_id,
                          int64_t pid, const struct sampled_thread *thread);

/* A row of _buckets; schema/tables.sql describes the columns. */
struct bucket {
    int64_t id, time, duration_s, imported_at, ages_from, thinned_by;
    bool is_rolled_up;
};

static inline int64_t bucket_start(int64_t time, int64_t width_s)
{
    return time - (time % width_s + width_s) % width_s;
}

/* Finds or creates the row of a time bucket and returns its id, ignoring bucket->id. If the row
 * exists, its ages_from is raised to bucket->ages_from, and its thinned_by is lowered likewise. */
int64_t dimensions_bucket(struct dimensions *dimensions, const struct bucket *bucket);
