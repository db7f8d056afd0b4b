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

bool receipts_park(struct db *db, const struct batch_id *id)
{
    if (!receipts_add(db, id))
        return false;
    DB_RUN(db, "INSERT INTO _parked VALUES (?, ?, unixepoch())", run_of(id), DB_INT(id->sequence));
    return true;
}

bool receipts_unpark(struct db *db, const struct batch_id *id)
{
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
