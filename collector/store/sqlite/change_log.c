#include "collector/store/sqlite/change_log.h"

enum {
    /* The summary takes whole rows, and must be able to take small steps on a full disk. */
    MAX_ROW_ENTRIES = 4096,
};

void change_log_deinit(struct change_log *log)
{
    buffer_deinit(&log->entries);
}

void change_log_write(struct change_log *log)
{
    buffer_reserve(&log->entries, 1); /* An empty blob needs an address, or it would be NULL. */
    DB_RUN(log->db, "INSERT INTO _changes SELECT NULL, last_location, ?, ? FROM _store",
           DB_INT(log->count), DB_BLOB(log->entries.data, log->entries.size));
    log->count = log->entries.size = 0;
}

void change_log_flush(struct change_log *log)
{
    if (log->count > 0)
        change_log_write(log);
}

void change_log_add(struct change_log *log, const struct block *block, bool is_deletion)
{
    for (size_t done = 0, count; done < block->rows.count; done += count) {
        const struct thinning_row *rows = &block->rows.items[done];
        count = MIN(block->rows.count - done, MAX_ROW_ENTRIES - log->count);
        uint64_t unit = rows->weight / rows->count, previous = 0;
        uint8_t *out = buffer_reserve(&log->entries, (count + 1) * 3 * VARINT_MAX_BYTES);
        out = varint_write(out, (uint64_t)block->key.event_id);
        out = varint_write(out, count * 2 + is_deletion);
        out = varint_write(out, unit);
        for (const struct thinning_row *row = rows; row < rows + count; row++) {
            bool has_weight = row->weight != row->count * unit;
            out = varint_write(out, zigzag_encode(row->stack_id - previous));
            out = varint_write(out, row->count * 2 + has_weight);
            out = has_weight ? varint_write(out, row->weight) : out;
            previous = row->stack_id;
        }
        log->entries.size = (size_t)(out - log->entries.data);
        log->count += count;
        if (log->count == MAX_ROW_ENTRIES)
            change_log_write(log);
    }
}

static void decode_row(struct db *db, struct cursor entries, int64_t event_id,
                       packed_entries *changes)
{
    while (entries.left > 0) {
        bool is_wanted = (int64_t)cursor_varint(&entries) == event_id;
        uint64_t header = cursor_varint(&entries), unit = cursor_varint(&entries), stack_id = 0;
        uint64_t sign = header % 2 ? UINT64_MAX : 1;
        for (uint64_t left = header / 2; left > 0 && !entries.failed; left--) {
            stack_id += zigzag_decode(cursor_irregular_varint(&entries));
            uint64_t tag = cursor_varint(&entries), count = tag / 2;
            uint64_t weight = tag % 2 ? cursor_varint(&entries) : count * unit;
            if (is_wanted)
                ARRAY_PUSH(*changes, (struct packed_entry){stack_id, (int64_t)(sign * count),
                                                           (int64_t)(sign * weight)});
        }
    }
    if (entries.failed)
        db_fail_damaged(db, "the log of changes is cut short");
}

void change_log_read(struct db *db, int64_t event_id, int64_t last_id, packed_entries *changes)
{
    sqlite3_stmt *row = DB_QUERY(db, "SELECT entries FROM _changes WHERE id <= ?", DB_INT(last_id));
    while (db_step(db, row))
        decode_row(db, db_blob(row, 0), event_id, changes);
}
