#include "collector/store/tables/forwarding_table.h"

/* Marks everything in the store as not yet forwarded. */
static void mark_all_unsent(struct db *db)
{
    DB_RUN(db, "UPDATE _forwarding SET has_begun = 1, sent_block = 0, attempt = 0");
    DB_RUN(db, "UPDATE _blocks SET is_sent = 0 WHERE is_sent");
    /* Function names need no separate resend, because they go with the first stack that uses
     * them. */
    DB_RUN(db, "UPDATE _binaries SET sent_location = named_location");
    DB_RUN(db, "DELETE FROM _outbox");
    DB_RUN(db, "INSERT INTO _outbox SELECT NULL, 0, b.ages_from, b.time, b.duration, c.host_id,"
               " c.event_id, c.hz, c.watched_ms, c.first_ms, c.end_ms, c.sampled, NULL"
               " FROM _coverage c JOIN _buckets b ON b.id = c.bucket_id");
    DB_RUN(db, "INSERT INTO _outbox SELECT NULL, 0, b.ages_from, b.time, b.duration, l.host_id,"
               " l.event_id, 0, 0, 0, 0, l.count, l.reason"
               " FROM _losses l JOIN _buckets b ON b.id = l.bucket_id");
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
        DB_RUN(db, "UPDATE _forwarding SET sent_block = ?, attempt = 0, last_error = NULL",
               DB_INT(update->last_block));
        DB_RUN(db, "DELETE FROM _outbox WHERE id <= ?", DB_INT(update->last_coverage));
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
