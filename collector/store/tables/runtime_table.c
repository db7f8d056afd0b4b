#include "collector/store/tables/runtime_table.h"

#include "shared/wire/wire.h"

static bool is_same_runtime(const struct sampled_runtime *a, const struct sampled_runtime *b)
{
    return strcmp(a->name, b->name) == 0 && strcmp(a->version, b->version) == 0 &&
           strcmp(a->path, b->path) == 0;
}

typedef ARRAY(struct sampled_runtime) sampled_runtimes;

/* Two containers may have different files at one path, so a batch can list a runtime twice. The
 * merged entry has the first problem of those entries. */
static void merge_runtimes(const struct sample_batch *batch, sampled_runtimes *merged)
{
    ARRAY_EACH (runtime, batch->runtimes) {
        size_t i = 0;
        while (i < merged->count && !is_same_runtime(&merged->items[i], runtime))
            i++;
        if (i == merged->count) {
            ARRAY_PUSH(*merged, *runtime);
            continue;
        }
        struct sampled_runtime *first = &merged->items[i];
        first->samples = db_saturating_add(first->samples, runtime->samples);
        first->unread_samples = db_saturating_add(first->unread_samples, runtime->unread_samples);
        if (!*first->problem)
            first->problem = runtime->problem;
    }
}

/* The texts are cut, so that a host's rows are bounded in size too. A parked batch is stored after
 * later ones, and must not bring back a problem that they have replaced. */
static const char upsert[] =
    "INSERT INTO _runtimes VALUES (NULL, ?1, substr(?2, 1, 64), substr(?3, 1, 64),"
    " substr(?4, -512), substr(?5, 1, 1024), ?6, ?7, ?8, ?8)"
    " ON CONFLICT DO UPDATE SET problem = excluded.problem, last_seen = max(last_seen, ?8),"
    " samples = CAST(iif(problem = excluded.problem, samples, 0) + ?6 AS INTEGER),"
    " unread = CAST(iif(problem = excluded.problem, unread, 0) + ?7 AS INTEGER),"
    " since = iif(problem = excluded.problem, min(since, ?8), ?8)"
    " WHERE problem = excluded.problem OR last_seen <= ?8";

void runtime_table_add(struct db *db, int64_t host_id, const struct sample_batch *batch)
{
    if (batch->runtimes.count == 0)
        return;
    AUTO_FREE sampled_runtimes runtimes = {0};
    merge_runtimes(batch, &runtimes);
    ARRAY_EACH (runtime, runtimes)
        DB_RUN(db, upsert, DB_INT(host_id), DB_TEXT(runtime->name), DB_TEXT(runtime->version),
               DB_TEXT(runtime->path), DB_TEXT(runtime->problem), DB_INT(runtime->samples),
               DB_INT(runtime->unread_samples), DB_INT(batch->arrival_time));
    int64_t count = DB_RUN(db, "SELECT count(*) FROM _runtimes WHERE host_id = ?", DB_INT(host_id));
    if (count > WIRE_MAX_RUNTIMES)
        DB_RUN(db,
               "DELETE FROM _runtimes WHERE id IN (SELECT id FROM _runtimes WHERE host_id = ?"
               " ORDER BY last_seen, id LIMIT ?)",
               DB_INT(host_id), DB_INT(count - WIRE_MAX_RUNTIMES));
}

bool runtime_table_expire(struct db *db, int64_t cutoff)
{
    /* Even a DELETE that finds nothing would take the write lock. */
    if (!DB_RUN(db, "SELECT 1 FROM _runtimes WHERE last_seen < ? LIMIT 1", DB_INT(cutoff)))
        return false;
    DB_RUN(db,
           "DELETE FROM _runtimes WHERE id IN"
           " (SELECT id FROM _runtimes WHERE last_seen < ? LIMIT 64)",
           DB_INT(cutoff));
    return true;
}
