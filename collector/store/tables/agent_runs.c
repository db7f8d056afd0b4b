#include "collector/store/tables/agent_runs.h"

#include "collector/store/tables/claims.h"

enum {
    /* A run that has not finished is taken to sample for this long after its latest batch. */
    NEXT_BATCH_MS = 15000,
    REPLACED_RUN_MS = 60000,
    /* A run that has not finished may be silent for this long, as when it cannot connect. */
    SILENT_RUN_MS = 3600 * 1000,
};

/* The column `breadth`. */
enum breadth {
    BREADTH_PROCESSES,
    BREADTH_CGROUP,
    BREADTH_HOST,
};

static enum breadth breadth_of(const struct sample_batch *batch)
{
    if (batch->is_whole_host)
        return BREADTH_HOST;
    return batch->target_cgroup && *batch->target_cgroup ? BREADTH_CGROUP : BREADTH_PROCESSES;
}

static struct db_value run_value(const struct wire_uuid *run)
{
    return DB_BLOB(run->bytes, sizeof run->bytes);
}

/* A run that began after another's last sample is its restart. But a look at one process does
 * not replace an agent of the whole host. If the earlier run is alive after all, its next batch
 * shows that. */
static void replace_earlier_runs(struct db *db, int64_t host_id)
{
    DB_RUN(db,
           "UPDATE _runs AS earlier SET is_replaced = 1 WHERE host_id = ?1 AND NOT is_replaced"
           " AND EXISTS (SELECT 1 FROM _runs WHERE host_id = ?1 AND start_ms > earlier.start_ms"
           " AND start_ms >= earlier.end_ms AND (breadth = ?2 OR earlier.breadth != ?2))",
           DB_INT(host_id), DB_INT(BREADTH_HOST));
    DB_RUN(db,
           "DELETE FROM _runs WHERE host_id = ?1 AND is_replaced"
           " AND end_ms + ?2 < (SELECT max(end_ms) FROM _runs WHERE host_id = ?1)",
           DB_INT(host_id), DB_INT(REPLACED_RUN_MS));
}

void agent_runs_note(struct db *db, int64_t host_id, const struct wire_uuid *run,
                     const struct sample_batch *batch)
{
    struct interval covered = sample_batch_interval(batch);
    /* Parked batches are stored late, so the order of a run's batches must not matter. */
    DB_RUN(db,
           "INSERT INTO _runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, 0)"
           " ON CONFLICT DO UPDATE SET is_replaced = 0, start_ms = min(start_ms, ?3),"
           " end_ms = max(end_ms, ?4), last_seen = max(last_seen, ?5), breadth = max(breadth, ?6),"
           " is_finished = is_finished OR ?7, boot = coalesce(?8, boot),"
           " pid_namespace = max(pid_namespace, ?9), labels = coalesce(?10, labels)",
           DB_INT(host_id), run_value(run), DB_INT(covered.start_ms), DB_INT(covered.end_ms),
           DB_INT(batch->arrival_time), DB_INT(breadth_of(batch)), DB_INT(batch->is_last),
           batch->seconds > 0 ? DB_INT(batch->boot) : DB_NULL, DB_INT(batch->pid_namespace),
           DB_TEXT(batch->is_whole_host ? batch->labels : NULL));
    if (DB_RUN(db, "SELECT count(*) > 1 FROM _runs WHERE host_id = ?", DB_INT(host_id)))
        replace_earlier_runs(db, host_id);
    DB_RUN(db,
           "UPDATE _hosts SET running_seen = (SELECT coalesce(max(last_seen), 0) FROM _runs"
           " WHERE host_id = ?1 AND NOT is_finished AND NOT is_replaced) WHERE id = ?1",
           DB_INT(host_id));
}

void other_runs_deinit(struct other_runs *others)
{
    free(others->host_labels);
}

struct other_runs agent_runs_compare(struct db *db, int64_t host_id, const struct wire_uuid *run,
                                     const struct sample_batch *batch)
{
    struct other_runs others = {0};
    struct interval covered = sample_batch_interval(batch);
    sqlite3_stmt *row =
        DB_QUERY(db,
                 "SELECT boot, pid_namespace, start_ms, end_ms, is_finished, labels, is_replaced"
                 " FROM _runs WHERE host_id = ? AND run != ? AND boot NOT NULL ORDER BY start_ms",
                 DB_INT(host_id), run_value(run));
    while (db_step(db, row)) {
        uint64_t boot = db_uint(row, 0), pid_namespace = db_uint(row, 1);
        struct interval sampled = {db_int(row, 2), db_int(row, 3)};
        others.has_unknown_overlap |= boot == 0 && batch->boot == 0 &&
                                      interval_length(interval_intersect(sampled, covered)) > 1000;
        /* A run that seems replaced may yet send a batch to compare, but passes on no labels. */
        bool is_replaced = db_int(row, 6);
        int64_t possible_end_ms = sampled.end_ms + (db_int(row, 4) ? 0 : SILENT_RUN_MS);
        others.has_other_kind |=
            (boot == 0) != (batch->boot == 0) && possible_end_ms > covered.start_ms;
        if (!is_replaced)
            sampled.end_ms = possible_end_ms;
        bool sees_batch =
            boot != 0 && boot == batch->boot &&
            (pid_namespace == batch->pid_namespace || pid_namespace == ROOT_PID_NAMESPACE);
        if (sees_batch && !batch->is_whole_host && !others.host_labels && *db_text(row, 5) &&
            interval_length(interval_intersect(sampled, covered)) > 0)
            others.host_labels = string_copy(db_text(row, 5));
    }
    return others;
}

bool agent_runs_expect_closer_look(struct db *db, const struct wire_uuid *run,
                                   const struct sample_batch *batch)
{
    struct interval covered = sample_batch_interval(batch);
    sqlite3_stmt *row = DB_QUERY(
        db,
        "SELECT host_id, run, pid_namespace FROM _runs r"
        " WHERE host_id = (SELECT id FROM _hosts WHERE name = ?1) AND run != ?2 AND NOT is_finished"
        " AND boot != 0 AND ?3 IN (0, boot) AND end_ms < ?5 AND end_ms + ?6 > ?4"
        " AND length(run) = 16"
        " AND (breadth < ?7 OR breadth = ?7 AND start_ms >"
        "  coalesce((SELECT start_ms FROM _runs WHERE host_id = r.host_id AND run = ?2), ?4))",
        DB_TEXT(batch->host.name), run_value(run), DB_INT(batch->boot), DB_INT(covered.start_ms),
        DB_INT(covered.end_ms), DB_INT(NEXT_BATCH_MS), DB_INT(breadth_of(batch)));
    bool is_expected = false;
    while (db_step(db, row)) {
        struct wire_uuid other;
        memcpy(other.bytes, sqlite3_column_blob(row, 1), sizeof other.bytes);
        bool sees_other =
            batch->pid_namespace == db_int(row, 2) || batch->pid_namespace == ROOT_PID_NAMESPACE;
        is_expected = is_expected || (batch->is_whole_host && sees_other) ||
                      claims_share_process(db, db_int(row, 0), &other, batch);
    }
    return is_expected;
}
