/* Samples are stored twice, in _blocks and in _samples, so each copy fills the gaps of the other.
 * Whatever a surviving sample refers to is replaced by a placeholder if it is lost. */
#include "collector/store/repair/reconcile.h"

#include "collector/model/sample.h"
#include "collector/store/block.h"
#include "shared/base/buffer.h"

static void run_all(struct db *db, const char *const *statements)
{
    for (; *statements; statements++)
        DB_RUN(db, *statements);
}

/* Adds a block's samples to temp.packed, and returns whether the block is well formed. */
static bool unpack_block(struct db *db, sqlite3_stmt *row)
{
    struct cursor block = db_blob(row, 4);
    struct block_group group;
    while (block.left > 0) {
        if (!block_next_group(&block, &group) || group.series_id == 0 || group.entries.left == 0)
            return false;
        while (group.entries.left > 0) {
            if (!block_next_entry(&group) || group.count == 0)
                return false;
            DB_RUN(db, "INSERT INTO packed VALUES (?, ?, ?, ?, ?, ?, ?, ?)", DB_INT(db_int(row, 0)),
                   DB_INT(db_int(row, 1)), DB_INT(db_int(row, 2)), DB_INT(db_int(row, 3)),
                   DB_INT(group.stack_id), DB_INT(group.series_id), DB_INT(group.count),
                   DB_INT(group.weight));
        }
    }
    return true;
}

/* Deletes the malformed blocks, and adds a block for each row of _samples that none holds. */
static void complete_blocks(struct db *db)
{
    DB_RUN(db, "CREATE TEMP TABLE packed (block, bucket_id, host_id, event_id, stack_id,"
               " series_id, count, weight)");
    sqlite3_stmt *row = DB_QUERY(db, "SELECT id, bucket_id, host_id, event_id, entries FROM _blocks"
                                     " WHERE bucket_id IN (SELECT id FROM _buckets)");
    while (db_step(db, row)) {
        int64_t last = DB_RUN(db, "SELECT max(rowid) FROM packed");
        if (!unpack_block(db, row))
            DB_RUN(db, "DELETE FROM packed WHERE rowid > ?", DB_INT(last));
    }
    DB_RUN(db, "DELETE FROM _blocks WHERE id NOT IN (SELECT block FROM packed)");
    DB_RUN(db, "CREATE TEMP TABLE gaps AS SELECT bucket_id, host_id, event_id, stack_id, series_id,"
               "  count, max(weight, 0) AS weight"
               " FROM (SELECT bucket_id, stack_id, series_id, CAST(total(count) AS INTEGER) count,"
               "   CAST(total(weight) AS INTEGER) weight"
               "  FROM (SELECT * FROM _samples UNION ALL"
               "   SELECT bucket_id, stack_id, series_id, -count, -weight FROM packed)"
               "  GROUP BY 1, 2, 3)"
               " JOIN _series s ON s.id = series_id JOIN _workloads w ON w.id = s.workload_id"
               " WHERE count > 0 AND bucket_id IN (SELECT id FROM _buckets)");
    row = DB_QUERY(db, "SELECT * FROM gaps");
    SCOPED_BUFFER entry = {0};
    SCOPED_BUFFER block = {0};
    while (db_step(db, row)) {
        entry.size = block.size = 0;
        buffer_append_varint(&entry, db_uint(row, 3));
        buffer_append_varint(&entry, db_uint(row, 5));
        buffer_append_varint(&entry, db_uint(row, 6));
        buffer_append_varint(&block, db_uint(row, 4));
        buffer_append_varint(&block, 0);
        buffer_append_varint(&block, entry.size);
        buffer_append(&block, entry.data, entry.size);
        /* The lost block counts as forwarded, because sending it again would count it twice. */
        DB_RUN(db, "INSERT INTO _blocks SELECT NULL, ?, ?, ?, has_begun, ? FROM _forwarding",
               DB_INT(db_int(row, 0)), DB_INT(db_int(row, 1)), DB_INT(db_int(row, 2)),
               DB_BLOB(block.data, block.size));
    }
    DB_RUN(db, "INSERT INTO packed SELECT 0, * FROM gaps");
}

static const char *const mend_dimensions[] = {
    "UPDATE _buckets SET ages_from = max(time + duration, imported_at) WHERE ages_from = 0",
    "DELETE FROM _coverage WHERE bucket_id NOT IN (SELECT id FROM _buckets)",
    "DELETE FROM _losses WHERE bucket_id NOT IN (SELECT id FROM _buckets)",
    "CREATE TEMP TABLE uses AS SELECT host_id, event_id FROM packed UNION SELECT host_id, event_id"
    " FROM _coverage UNION SELECT host_id, event_id FROM _losses",
    "INSERT OR IGNORE INTO _hosts (id, name, imported, last_seen, clock_skew, sampled, lost)"
    " SELECT host_id, '[lost ' || host_id || ']', 1, 0, 0, 0, 0 FROM uses",
    "INSERT OR IGNORE INTO _events (id, name)"
    " SELECT event_id, '[lost ' || event_id || ']' FROM uses",
    "DELETE FROM _series WHERE workload_id NOT IN (SELECT id FROM _workloads)",
    "INSERT OR IGNORE INTO _workloads SELECT NULL, host_id, '{}', '', '', '', '', '[lost]'"
    " FROM packed WHERE series_id NOT IN (SELECT id FROM _series)",
    "INSERT OR IGNORE INTO _series SELECT series_id, w.id, event_id, -1,"
    "  '[lost ' || series_id || ']', '' FROM packed JOIN _workloads w USING (host_id)"
    " WHERE comm = '[lost]' AND series_id NOT IN (SELECT id FROM _series)",
    NULL,
};

static const char *const rebuild_copies[] = {
    "DELETE FROM _samples",
    "INSERT INTO _samples SELECT bucket_id, stack_id, series_id, count, weight FROM packed WHERE 1"
    " ON CONFLICT DO UPDATE SET " DB_ADD("count") ", " DB_ADD("weight"),
    "DELETE FROM _totals",
    "INSERT INTO _totals SELECT stack_id, event_id, count, weight FROM packed WHERE 1"
    " ON CONFLICT DO UPDATE SET " DB_ADD("count") ", " DB_ADD("weight"),
    "DELETE FROM _stack_pages",
    NULL,
};

static void mend_stacks(struct db *db, struct repair_report *report)
{
    DB_RUN(db, "DELETE FROM _stacks WHERE NOT json_valid(locations)"
               " OR id NOT IN (SELECT stack_id FROM _totals)");
    report->samples_without_stack = DB_RUN(
        db, "SELECT total(count) FROM _totals WHERE stack_id NOT IN (SELECT id FROM _stacks)");
    DB_RUN(db,
           "INSERT OR IGNORE INTO _binaries (kind, build_id, name, path, state)"
           " VALUES (?, '', '[unknown]', '', 'missing')",
           DB_INT(CODE_UNKNOWN));
    struct db_value unknown =
        DB_INT(DB_RUN(db, "SELECT id FROM _binaries WHERE kind = ?", DB_INT(CODE_UNKNOWN)));

    /* A lost location is put in the unknown module, at an address that no other has. */
    DB_RUN(db, "DELETE FROM _locations WHERE binary_id NOT IN (SELECT id FROM _binaries)");
    DB_RUN(db,
           "INSERT OR IGNORE INTO _locations SELECT value, ?, -value, 0"
           " FROM _stacks, json_each(locations) WHERE value NOT IN (SELECT id FROM _locations)",
           unknown);
    if (report->samples_without_stack > 0) {
        int64_t location = DB_RUN(db,
                                  "INSERT INTO _locations VALUES (NULL, ?, 0, 0)"
                                  " ON CONFLICT DO UPDATE SET address = 0 RETURNING id",
                                  unknown);
        DB_RUN(db,
               "INSERT OR IGNORE INTO _stacks SELECT stack_id, 0, ?, json_array(?) FROM _totals"
               " WHERE stack_id NOT IN (SELECT id FROM _stacks)",
               DB_INT(ENDING_BAD_DATA), DB_INT(location));
        DB_RUN(db, "INSERT OR IGNORE INTO _frames VALUES (? * 256, ?, NULL, 0, 0, NULL, NULL)",
               DB_INT(location), unknown);
    }
}

/* A location needs frames from level 0 up to one that is not inlined, each with its name. */
static const char *const mend_frames[] = {
    "UPDATE _frames SET file_id = NULL WHERE file_id NOT IN (SELECT id FROM _source_files)",
    "CREATE TEMP TABLE unnamed AS SELECT * FROM _locations l WHERE NOT coalesce("
    " (SELECT count(*) = max(id) % 256 + 1 AND NOT min(inlined) AND min(binary_id = l.binary_id AND"
    "   (function_id IS NULL OR function_id IN (SELECT id FROM _functions)))"
    "  FROM _frames WHERE id BETWEEN l.id * 256 AND l.id * 256 + 255), 0)",
    "DELETE FROM _frames WHERE id >> 8 IN (SELECT id FROM unnamed)"
    " OR id >> 8 NOT IN (SELECT id FROM _locations)",
    "INSERT INTO _frames SELECT id * 256, binary_id, NULL, 0, max(address, 0), NULL, NULL"
    " FROM unnamed",
    "UPDATE _binaries SET name = '[lost]', state = 'missing' WHERE state = ''",
    "UPDATE _binaries SET origin = NULL, state = 'missing'"
    " WHERE origin IS NOT NULL AND id NOT IN (SELECT binary_id FROM _files)",
    "UPDATE _binaries SET"
    " last_location = coalesce((SELECT max(id) FROM _locations WHERE binary_id = _binaries.id), 0),"
    " named_location = iif(id IN (SELECT binary_id FROM unnamed), 0, named_location)",
    "DELETE FROM _files WHERE binary_id NOT IN (SELECT id FROM _binaries)",
    NULL,
};

/* _coverage says how many samples were taken. Those that are neither stored nor lost are lost. */
static const char *const count_losses[] = {
    "CREATE TEMP TABLE balance AS SELECT bucket_id, host_id, event_id,"
    " CAST(total(count) AS INTEGER) AS missing"
    " FROM (SELECT bucket_id, host_id, event_id, sampled AS count FROM _coverage"
    "  UNION ALL SELECT bucket_id, host_id, event_id, -count FROM _losses"
    "  UNION ALL SELECT bucket_id, host_id, event_id, -count FROM packed) GROUP BY 1, 2, 3",
    "INSERT INTO _losses SELECT time, bucket_id, host_id, event_id, '" LOSS_DAMAGED_DATABASE "',"
    " missing FROM balance JOIN _buckets ON id = bucket_id WHERE missing > 0"
    " ON CONFLICT DO UPDATE SET " DB_ADD("count"),
    "INSERT INTO _coverage SELECT bucket_id, host_id, event_id, 0, duration * 1000, -missing, 0,"
    " duration * 1000 FROM balance JOIN _buckets ON id = bucket_id WHERE missing < 0"
    " ON CONFLICT DO UPDATE SET " DB_ADD("sampled"),
    "UPDATE _hosts SET"
    " lost = max(lost, (SELECT CAST(total(count) AS INTEGER) FROM _losses WHERE host_id = id)),"
    " sampled = max(sampled,"
    "  (SELECT CAST(total(sampled) AS INTEGER) FROM _coverage WHERE host_id = id))",
    NULL,
};

void store_reconcile(struct db *db, struct repair_report *report)
{
    complete_blocks(db);
    run_all(db, mend_dimensions);
    run_all(db, rebuild_copies);
    mend_stacks(db, report);
    run_all(db, mend_frames);
    run_all(db, count_losses);
    ARRAY_EACH (table, report->tables)
        report->has_uncounted_losses |=
            strcmp(table->name, "_coverage") == 0 || strcmp(table->name, "_buckets") == 0;
    report->locations_without_name = DB_RUN(db, "SELECT count(*) FROM unnamed");
    report->lost_samples = DB_RUN(db, "SELECT total(missing) FROM balance WHERE missing > 0");
    report->samples = DB_RUN(db, "SELECT total(count) FROM _totals");
}
