#include "collector/store/tables/forwarding_table.h"

static void empty_outbox(struct db *db, int64_t last_id)
{
    DB_RUN(db,
           "DELETE FROM _chunks WHERE id IN (SELECT c.id FROM _outbox o CROSS JOIN _chunks c"
           " ON c.id > o.id - o.chunks AND c.id <= o.id WHERE o.id <= ?)",
           DB_INT(last_id));
    DB_RUN(db, "DELETE FROM _outbox WHERE id <= ?", DB_INT(last_id));
}

/* Marks everything in the store as not yet forwarded. */
static void mark_all_unsent(struct db *db)
{
    DB_RUN(db, "UPDATE _forwarding SET has_begun = 1, sent_block = 0, attempt = 0");
    DB_RUN(db, "UPDATE _blocks SET is_sent = 0 WHERE is_sent");
    /* Function names need no separate resend, because they go with the first stack that uses
     * them. */
    DB_RUN(db, "UPDATE _binaries SET sent_location = named_location");
    empty_outbox(db, INT64_MAX);
}

void forwarding_apply(struct db *db, const struct forwarding_update *update)
{
    switch (update->kind) {
    case FORWARDING_OFF:
    case FORWARDING_ON:
        DB_RUN(db, "UPDATE _forwarding SET is_on = ?1, last_error = NULL WHERE is_on OR ?1",
               DB_INT(update->kind == FORWARDING_ON));
        if (update->kind == FORWARDING_ON && !forwarding_has_begun(db))
            mark_all_unsent(db);
        break;
    case FORWARDING_RESET:
        mark_all_unsent(db);
        break;
    case FORWARDING_ATTEMPT:
        DB_RUN(db, "UPDATE _forwarding SET attempt = ?", DB_INT(update->attempt));
        break;
    case FORWARDING_DONE:
        DB_RUN(db, "UPDATE _forwarding SET sent_block = ?, attempt = 0, last_error = ?",
               DB_INT(update->last_block), DB_TEXT(update->error));
        empty_outbox(db, update->last_block);
        ARRAY_EACH (names, update->names)
            DB_RUN(db, "UPDATE _binaries SET sent_location = ? WHERE id = ? AND generation = ?",
                   DB_INT(names->last_location), DB_INT(names->binary_row),
                   DB_INT(names->generation));
        break;
    case FORWARDING_FAILED:
        DB_RUN(db, "UPDATE _forwarding SET last_error = ?", DB_TEXT(update->error));
        break;
    }
}

bool forwarding_has_begun(struct db *db)
{
    return DB_RUN(db, "SELECT has_begun FROM _forwarding");
}

char *forwarding_copy_error(struct db *db)
{
    sqlite3_stmt *row = DB_QUERY(db, "SELECT last_error FROM _forwarding");
    return string_copy(db_step(db, row) ? db_text(row, 0) : "");
}
