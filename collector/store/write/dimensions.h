/* The ids of what a sample is filed under: host, event, workload, series and bucket. Rows are
 * created on first use. It belongs to the writer's thread, and works inside its transactions. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"
#include "collector/store/write/id_cache.h"
#include "shared/base/buffer.h"

struct dimensions {
    struct db *db; /* Borrowed. */
    struct id_cache ids;
    struct buffer key;
};

void dimensions_init(struct dimensions *dimensions, struct db *db);
void dimensions_deinit(struct dimensions *dimensions);
/* Call after a rollback or a deletion, which make remembered ids wrong. */
void dimensions_forget(struct dimensions *dimensions);

int64_t dimensions_host(struct dimensions *dimensions, const char *name);
int64_t dimensions_event(struct dimensions *dimensions, const char *name);
int64_t dimensions_workload(struct dimensions *dimensions, int64_t host_id,
                            const struct sampled_process *process);
int64_t dimensions_series(struct dimensions *dimensions, int64_t workload_id, int64_t event_id,
                          int64_t pid, const struct sampled_thread *thread);

/* A row of _buckets. */
struct bucket {
    int64_t time, duration_s, imported_at, ages_from;
    bool is_rolled_up;
};

static inline int64_t bucket_start(int64_t time, int64_t width_s)
{
    return time - (time % width_s + width_s) % width_s;
}

/* A bucket that exists keeps the later ages_from. */
int64_t dimensions_bucket(struct dimensions *dimensions, const struct bucket *bucket);
