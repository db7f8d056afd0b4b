#include "collector/store/tables/receipts.h"

#include "collector/store/tables/imported_parts.h"

static struct db_value run_of(const struct batch_id *id)
{
    return DB_BLOB(id->run.bytes, sizeof(id->run.bytes));
}

bool receipts_add(struct db *db, const struct batch_id *id)
{
    /* Sequence numbers from 2^63 up become negative in SQLite, but are still consecutive there. */
    int64_t sequence = (int64_t)id->sequence, first = sequence, last = sequence;
    int64_t first_before, last_before;

    sqlite3_stmt *before = DB_QUERY(db,
                                    "SELECT first, last FROM _received WHERE run = ? AND first <= ?"
                                    " ORDER BY first DESC LIMIT 1",
                                    run_of(id), DB_INT(sequence));
    if (DB_FETCH(db, before, &first_before, &last_before)) {
        if (last_before >= sequence)
            return false;
        if (last_before + 1 == sequence)
            first = first_before;
    }

    sqlite3_stmt *after =
        DB_QUERY(db, "DELETE FROM _received WHERE run = ? AND first = ? + 1 RETURNING last",
                 run_of(id), DB_INT(sequence));
    DB_FETCH(db, after, &last);
    DB_RUN(db, "REPLACE INTO _received VALUES (?, ?, ?, unixepoch())", run_of(id), DB_INT(first),
           DB_INT(last));
    return true;
}

bool receipts_park(struct db *db, const struct batch_id *id, const struct sample_batch *losses)
{
    if (!receipts_add(db, id))
        return false;
    DB_RUN(db, "INSERT INTO _parked (run, sequence, time) VALUES (?, ?, unixepoch())", run_of(id),
           DB_INT(id->sequence));
    if (!losses)
        return true;
    const struct sampled_host *host = &losses->host;
    DB_RUN(db,
           "UPDATE _parked SET host = json_object('name', ?, 'arch', ?, 'kernel', ?,"
           " 'cpu_model', ?, 'agent_version', ?, 'cpus', ?, 'skew_ms', ?, 'imported', ?,"
           " 'last_seen', ?) WHERE run = ? AND sequence = ?",
           DB_TEXT(host->name), DB_TEXT(host->arch), DB_TEXT(host->kernel),
           DB_TEXT(host->cpu_model), DB_TEXT(host->agent_version), DB_INT(host->cpus),
           DB_INT(host->skew_ms), DB_INT(losses->imported), DB_INT(losses->arrival_time),
           run_of(id), DB_INT(id->sequence));
    ARRAY_EACH (loss, losses->losses) {
        const struct sampled_event *event = &losses->events.items[loss->event];
        DB_RUN(db,
               "INSERT INTO _parked_losses VALUES (?, ?, ?, ?, ?, ?, ?)"
               " ON CONFLICT DO UPDATE SET " DB_ADD("count"),
               run_of(id), DB_INT(id->sequence), DB_TEXT(event->type.name), DB_INT(loss->time),
               DB_TEXT(loss->reason), DB_INT(db_saturating_add(0, loss->count)), DB_INT(event->hz));
    }
    return true;
}

/* Returns a copy of the column's text, which the batch owns. */
static const char *copy_column(struct sample_batch *batch, sqlite3_stmt *query, int column)
{
    return ARRAY_PUSH(batch->owned_names, string_copy(db_text(query, column)));
}

static void load_parked_host(struct db *db, const struct batch_id *id, struct sample_batch *batch)
{
    sqlite3_stmt *query =
        DB_QUERY(db,
                 "SELECT host ->> 'name', host ->> 'arch', host ->> 'kernel', host ->> 'cpu_model',"
                 " host ->> 'agent_version', host ->> 'cpus', host ->> 'skew_ms',"
                 " host ->> 'imported', host ->> 'last_seen'"
                 " FROM _parked WHERE run = ? AND sequence = ? AND host IS NOT NULL",
                 run_of(id), DB_INT(id->sequence));
    while (db_step(db, query)) {
        batch->host.name = copy_column(batch, query, 0);
        batch->host.arch = copy_column(batch, query, 1);
        batch->host.kernel = copy_column(batch, query, 2);
        batch->host.cpu_model = copy_column(batch, query, 3);
        batch->host.agent_version = copy_column(batch, query, 4);
        batch->host.cpus = (uint32_t)db_int(query, 5);
        batch->host.skew_ms = db_int(query, 6);
        batch->imported = db_int(query, 7);
        batch->arrival_time = db_int(query, 8);
    }
}

static void load_parked_losses(struct db *db, const struct batch_id *id, struct sample_batch *batch)
{
    sqlite3_stmt *query = DB_QUERY(db,
                                   "SELECT event, hz, time, reason, count FROM _parked_losses"
                                   " WHERE run = ? AND sequence = ? ORDER BY event",
                                   run_of(id), DB_INT(id->sequence));
    for (const char *event = NULL; db_step(db, query);) {
        if (!event || strcmp(event, db_text(query, 0)) != 0) {
            event = copy_column(batch, query, 0);
            ARRAY_PUSH(batch->events,
                       (struct sampled_event){event_type_of(event), (uint32_t)db_int(query, 1)});
        }
        const char *reason = copy_column(batch, query, 3);
        ARRAY_PUSH(batch->losses, (struct sample_loss){.time = db_int(query, 2),
                                                       .event = (uint32_t)batch->events.count - 1,
                                                       .reason = reason,
                                                       .count = db_uint(query, 4)});
    }
}

void receipts_count_as_lost(struct sample_writer *writer, const struct batch_id *id)
{
    struct sample_batch batch = {0};
    load_parked_host(writer->db, id, &batch);
    load_parked_losses(writer->db, id, &batch);
    if (batch.host.name)
        sample_writer_add(writer, &id->run, &batch);
    ARRAY_EACH (name, batch.owned_names)
        free(*name);
    ARRAY_FREE(batch.owned_names);
    ARRAY_FREE(batch.events);
    ARRAY_FREE(batch.losses);
}

bool receipts_unpark(struct db *db, const struct batch_id *id)
{
    DB_RUN(db, "DELETE FROM _parked_losses WHERE run = ? AND sequence = ?", run_of(id),
           DB_INT(id->sequence));
    DB_RUN(db, "DELETE FROM _parked WHERE run = ? AND sequence = ?", run_of(id),
           DB_INT(id->sequence));
    return db_changed(db);
}

bool receipts_expire(struct db *db, int64_t cutoff)
{
    DB_RUN(db,
           "DELETE FROM _received WHERE (run, first) IN (SELECT run, first FROM _received"
           " WHERE time < ? AND run NOT IN (SELECT run FROM _parked) LIMIT 8192)",
           DB_INT(cutoff));
    return db_changed(db) || imported_parts_expire(db, cutoff);
}

void receipts_each_parked(struct db *db, void (*visit)(void *, const struct batch_id *),
                          void *context)
{
    sqlite3_stmt *query = DB_QUERY(db, "SELECT run, sequence FROM _parked"
                                       " WHERE length(run) = 16 ORDER BY time, run, sequence");
    while (db_step(db, query)) {
        struct batch_id id = {.sequence = db_uint(query, 1)};
        memcpy(id.run.bytes, sqlite3_column_blob(query, 0), sizeof(id.run.bytes));
        visit(context, &id);
    }
}
