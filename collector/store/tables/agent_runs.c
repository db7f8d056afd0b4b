#include "collector/store/tables/agent_runs.h"

void agent_runs_note(struct db *db, const struct batch_id *id, const struct sample_batch *batch)
{
    int64_t host_id = DB_RUN(db, "SELECT id FROM _hosts WHERE name = ?", DB_TEXT(batch->host.name));
    /* Parked batches are stored late, so the order of a run's batches must not matter. */
    DB_RUN(db,
           "INSERT INTO _runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET"
           " start_ms = min(start_ms, ?3), end_ms = max(end_ms, ?4),"
           " last_seen = max(last_seen, ?5), is_whole_host = is_whole_host OR ?6,"
           " is_finished = is_finished OR ?7",
           DB_INT(host_id), DB_BLOB(id->run.bytes, sizeof id->run.bytes),
           DB_INT(batch->start_time * 1000 + batch->head_ms),
           DB_INT((batch->start_time + batch->seconds) * 1000 - batch->tail_ms),
           DB_INT(batch->arrival_time), DB_INT(batch->is_whole_host), DB_INT(batch->is_last));
    /* A run that began after another's last sample is its restart. But a look at one process does
     * not replace an agent of the whole host. If the earlier run is alive after all, its next batch
     * adds it again. */
    DB_RUN(db,
           "DELETE FROM _runs AS earlier WHERE host_id = ?1 AND EXISTS (SELECT 1 FROM _runs"
           " WHERE host_id = ?1 AND start_ms > earlier.start_ms AND start_ms >= earlier.end_ms"
           " AND is_whole_host >= earlier.is_whole_host)",
           DB_INT(host_id));
    DB_RUN(db,
           "UPDATE _hosts SET running_seen = (SELECT coalesce(max(last_seen), 0) FROM _runs"
           " WHERE host_id = ?1 AND NOT is_finished) WHERE id = ?1",
           DB_INT(host_id));
}
