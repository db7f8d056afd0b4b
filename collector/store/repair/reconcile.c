/* The mending goes from the samples inwards: blocks, then the stacks that they use, then those
 * stacks' locations. Whatever a surviving sample refers to is replaced by a placeholder if it is
 * lost. Indexes, ranges of locations and the summary only repeat other tables, and are built anew.
 */
#include "collector/store/repair/reconcile.h"

#include "collector/store/repair/rules.h"
#include "collector/store/summary/summary.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/id_set.h"
#include "collector/store/tables/span_table.h"

struct mending {
    struct db *db;
    struct repair_report *report;
    struct sample_writer writer;
    struct map stacks;    /* Maps the id of each stack that is in use to its number of samples. */
    struct map locations; /* The set of those that sound stacks use. */
};

static void mending_deinit(struct mending *mending)
{
    sample_writer_deinit(&mending->writer);
    map_deinit(&mending->stacks);
    map_deinit(&mending->locations);
}

static void run_all(struct db *db, const char *const *statements)
{
    for (; *statements; statements++)
        DB_RUN(db, *statements);
}

static const char *const prepare_tables[] = {
    "DELETE FROM _changes",
    "DELETE FROM _old_names",
    "DELETE FROM _hot_functions",
    "DELETE FROM _hot_stacks",
    "DELETE FROM _location_runs",
    "DELETE FROM _claims WHERE start_ms NOT BETWEEN 0 AND end_ms OR end_ms > 1 << 59",
    "DELETE FROM _store WHERE rowid != (SELECT min(rowid) FROM _store)",
    "DELETE FROM _forwarding WHERE rowid != (SELECT min(rowid) FROM _forwarding)",
    "UPDATE _forwarding SET sent_block = 0 WHERE sent_block NOT" IS_ID,
    "DELETE FROM _events WHERE id NOT" IS_ID
    " OR id NOT IN (SELECT min(id) FROM _events GROUP BY name)",
    "UPDATE _events SET is_secondary = 1, count = 0, weight = 0, floor_weight = 0, floor_count = 0,"
    " is_refilling = 0",
    "DELETE FROM _buckets WHERE time NOT BETWEEN -1 << 49 AND 1 << 49 OR duration NOT" IS_ID,
    "UPDATE _buckets SET ages_from = max(time + duration, imported_at) WHERE ages_from = 0",
    "DELETE FROM _branches WHERE hour_id NOT IN (SELECT id FROM _branch_hours)",
    "UPDATE _branch_hours SET size = (SELECT count(*) FROM _branches WHERE hour_id = id)",
    "DELETE FROM _workloads WHERE NOT json_valid(labels)",
    "DELETE FROM _series WHERE workload_id NOT IN (SELECT id FROM _workloads) OR id NOT" IS_ID,
    "DELETE FROM _blocks WHERE id NOT" IS_ID " OR event_id NOT" IS_ID
    " OR bucket_id NOT IN (SELECT id FROM _buckets)",
    "DELETE FROM _outbox WHERE id NOT" IS_ID " OR (bucket_id, host_id, event_id) NOT IN"
    " (SELECT bucket_id, host_id, event_id FROM _blocks)",
    /* A block has at most the chunks before it that no other block has. One that survives only in
     * an index, where it has no thinned_by, gets all of those that are of its host and event. */
    "UPDATE _blocks SET chunks = min(iif(thinned_by < 1 OR chunks < 0, id, chunks), id - max("
    " coalesce((SELECT max(id) FROM _blocks b WHERE b.id < _blocks.id), 0),"
    " coalesce((SELECT max(id) FROM _outbox o WHERE o.id < _blocks.id), 0)))",
    "UPDATE _blocks SET thinned_by = (SELECT thinned_by FROM _buckets WHERE id = bucket_id),"
    " is_sent = (bucket_id, host_id, event_id) IN (SELECT bucket_id, host_id, event_id FROM "
    "_outbox)"
    " WHERE thinned_by < 1",
    /* Readers skip the variance in a block that says that it is not thinned. */
    "UPDATE _blocks SET thinned_by = 2 WHERE thinned_by = 1 AND EXISTS (SELECT 1 FROM _chunks c"
    " WHERE c.id > _blocks.id - chunks AND c.id <= _blocks.id AND variance NOT NULL)",
    "INSERT OR IGNORE INTO _hosts (id, name, imported, last_seen, clock_skew, sampled, lost)"
    " SELECT DISTINCT host_id, '[lost ' || host_id || ']', 1, 0, 0, 0, 0 FROM _blocks",
    /* A runtime that survives only in an index has no times. Its next batch brings it back. */
    "DELETE FROM _runtimes WHERE host_id NOT IN (SELECT id FROM _hosts) OR id NOT" IS_ID
    " OR unread NOT BETWEEN 0 AND samples OR since NOT BETWEEN 1 AND last_seen",
    "INSERT OR IGNORE INTO _events (id, name, unit, aggregation, is_wait)"
    " SELECT DISTINCT event_id, '[lost ' || event_id || ']', '', '', 0 FROM _blocks",
    "UPDATE _store SET indexed_location = 0, indexed_function = 0, summarized_change = 0,"
    " summarized_location = 0, rename_round = 0, recount_stack = 0, is_summary_broken = 0,"
    " has_met_damage = 0, has_thinned = EXISTS (SELECT 1 FROM _chunks WHERE variance NOT NULL),"
    " last_location = iif(last_location" IS_ID ", last_location, 0),"
    " last_chunk = max(iif(last_chunk" IS_ID ", last_chunk, 0),"
    "  coalesce((SELECT max(id) FROM _blocks), 0), coalesce((SELECT max(id) FROM _outbox), 0),"
    "  (SELECT sent_block FROM _forwarding))",
    "DELETE FROM _chunks WHERE id > (SELECT last_chunk FROM _store)",
    NULL,
};

/* The other columns follow from the name, which an index has too. */
static void mend_events(struct db *db)
{
    for (sqlite3_stmt *row = DB_QUERY(db, "SELECT id, name FROM _events"); db_step(db, row);) {
        struct event_type type = event_type_of(db_text(row, 1));
        DB_RUN(db, "UPDATE _events SET unit = ?, aggregation = ?, is_wait = ? WHERE id = ?",
               DB_TEXT(event_unit_name(type.unit)),
               DB_TEXT(type.aggregation == EVENT_GAUGE ? "gauge" : "sum"), DB_INT(type.is_wait),
               DB_INT(db_int(row, 0)));
    }
}

static void mend_binaries(struct db *db)
{
    DB_RUN(db, "DELETE FROM _binaries WHERE kind < 0 OR kind >= ? OR id NOT" IS_ID,
           DB_INT(CODE_KIND_COUNT));
    DB_RUN(db, "DELETE FROM _needs WHERE kind < 0 OR kind >= ?", DB_INT(COMPANION_KIND_COUNT));
    DB_RUN(db,
           "DELETE FROM _files WHERE binary_id NOT IN (SELECT id FROM _binaries) OR role < 0"
           " OR role >= ? OR length(sha256) != 64 OR sha256 GLOB '*[^0-9a-f]*'",
           DB_INT(FILE_ROLE_COUNT));
    /* A binary that survives only in an index has no state. Its functions and files tell the rest.
     */
    DB_RUN(db, "UPDATE _binaries SET name = module FROM (SELECT binary_id, module FROM _functions"
               " GROUP BY 1) WHERE id = binary_id AND state = ''");
    DB_RUN(db,
           "UPDATE _binaries SET origin = best.origin, state = best.state FROM (SELECT binary_id,"
           " origin, max(features & (?1 | ?2)), CASE WHEN features & ?1 THEN 'debuginfo'"
           " WHEN features & ?2 THEN 'symbols' ELSE 'stripped' END AS state FROM _files GROUP BY 1)"
           " best WHERE id = binary_id AND _binaries.state = ''",
           DB_INT(FILE_HAS_DWARF), DB_INT(FILE_HAS_SYMBOLS));
    DB_RUN(db,
           "UPDATE _binaries SET origin = NULL, state = 'missing'"
           " WHERE (origin NOT NULL OR state = '') AND id NOT IN (SELECT binary_id FROM _files)");
}

static void delete_garbled_chunks(struct db *db)
{
    sqlite3_stmt *row = DB_QUERY(db, ALL_CHUNKS);
    while (db_step(db, row))
        if (!rules_chunk_is_sound(db, row))
            DB_RUN(db, "DELETE FROM _chunks WHERE id = ?", DB_INT(db_int(row, 6)));
}

/* Gives a lost series a placeholder. Returns false if it is of another host or event. */
static bool mend_series(struct mending *mending, struct block_key key, uint64_t id)
{
    struct db *db = mending->db;
    int64_t host_id = 0, event_id = 0;
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT host_id, event_id FROM _series s"
                                 " JOIN _workloads w ON w.id = workload_id WHERE s.id = ?",
                                 DB_INT(id));
    if (DB_FETCH(db, row, &host_id, &event_id))
        return host_id == key.host_id && event_id == key.event_id;
    struct sampled_process process = {0, "{}", "", "", "", "", "[lost]"};
    DB_RUN(db, "INSERT INTO _series VALUES (?1, ?2, ?3, -1, '[lost ' || ?1 || ']', '')", DB_INT(id),
           DB_INT(dimensions_workload(&mending->writer.dimensions, key.host_id, &process)),
           DB_INT(key.event_id));
    return true;
}

/* The block says how many samples were taken. Those that are neither stored nor lost are lost. */
static void count_losses(struct mending *mending, struct block *block, uint64_t stored)
{
    uint64_t known = stored;
    const char *reason;
    json_t *count;
    json_object_foreach(block->losses, reason, count) known =
        db_saturating_add(known, (uint64_t)json_integer_value(count));
    if (block->coverage.sampled > known) {
        uint64_t missing = block->coverage.sampled - known;
        block_add_loss(block, LOSS_DAMAGED_DATABASE, missing);
        mending->report->lost_samples += (int64_t)missing;
        DB_RUN(mending->db, "UPDATE _hosts SET lost = CAST(lost + ? AS INTEGER) WHERE id = ?",
               DB_INT(missing), DB_INT(block->key.host_id));
    } else if (block->coverage.sampled == 0 && known > 0) {
        int64_t duration_ms =
            DB_RUN(mending->db, "SELECT duration * 1000 FROM _buckets WHERE id = ?",
                   DB_INT(block->key.bucket_id));
        block->coverage = (struct block_coverage){0, duration_ms, 0, duration_ms};
    }
    block->has_coverage = true;
    block->coverage.sampled = MAX(block->coverage.sampled, known);
    mending->report->samples += (int64_t)stored;
}

/* Removes the rows that belong to another host or event, and losses that are garbled. */
static void keep_own_rows(struct mending *mending, struct block *block)
{
    bool has_sound_losses = json_is_object(block->losses);
    const char *reason;
    json_t *count;
    json_object_foreach(block->losses, reason, count) has_sound_losses &=
        json_integer_value(count) > 0;
    if (!has_sound_losses)
        json_decref(TAKE(block->losses));
    size_t kept = 0;
    uint64_t series_id = 0;
    bool is_own = false;
    ARRAY_EACH (row, block->rows) {
        if (row->series_id != series_id)
            is_own = mend_series(mending, block->key, row->series_id);
        series_id = row->series_id;
        if (is_own)
            block->rows.items[kept++] = *row;
    }
    block->rows.count = kept;
}

/* Noise can make a count huge. The rows, the block and the host each tell how many samples there
 * can be, so one that exceeds both others is wrong. A host from an index tells nothing. */
static void remove_excess(struct db *db, struct block *block)
{
    int64_t of_host =
        DB_RUN(db, "SELECT sampled FROM _hosts WHERE id = ?", DB_INT(block->key.host_id));
    uint64_t most = of_host > 0 ? (uint64_t)of_host : INT64_MAX, stored = 0;
    size_t kept = 0;
    ARRAY_EACH (row, block->rows) {
        if (row->count > MAX(most, block->coverage.sampled))
            continue;
        stored = db_saturating_add(stored, row->count);
        block->rows.items[kept++] = *row;
    }
    block->rows.count = kept;
    if (block->coverage.sampled > MAX(most, stored))
        block->coverage.sampled = stored;
}

/* Writes the block again, with only its sound rows. */
static void mend_block(struct mending *mending, struct block_key key)
{
    struct block_table *table = &mending->writer.blocks;
    SCOPED(block) block = {0};
    if (!block_table_find(table, key, &block)) {
        db_fail_damaged(mending->db, "a block of samples cannot be mended");
        return;
    }
    keep_own_rows(mending, &block);
    remove_excess(mending->db, &block);
    uint64_t stored = 0;
    ARRAY_EACH (row, block.rows) {
        *map_slot(&mending->stacks, MAP_KEY(0, row->stack_id)) += row->count;
        stored = db_saturating_add(stored, row->count);
    }
    count_losses(mending, &block, stored);
    DB_RUN(mending->db, "DELETE FROM _blocks WHERE id = ?", DB_INT(block.id));
    block_delete_chunks(mending->db, &block);
    block_merge_rows(&block);
    block_table_insert(table, &block);
    change_log_add(&table->log, &block, false);
}

/* An unsent part keeps only the stacks that the blocks use, because all others are deleted. */
static void mend_unsent_part(struct mending *mending, sqlite3_stmt *row)
{
    struct db *db = mending->db;
    SCOPED(block) part = {0};
    block_read(db, row, &part);
    keep_own_rows(mending, &part);
    size_t kept = 0;
    ARRAY_EACH (sample, part.rows)
        if (map_get(&mending->stacks, MAP_KEY(0, sample->stack_id)))
            part.rows.items[kept++] = *sample;
    part.rows.count = kept;
    block_merge_rows(&part);
    int64_t old_id = part.id;
    SCOPED_BUFFER series = {0};
    block_write_chunks(db, &part, &series);
    DB_RUN(db,
           "UPDATE _outbox SET id = ?, chunks = ?, series = ?, losses = iif(?, losses, NULL)"
           " WHERE id = ?",
           DB_INT(part.id), DB_INT(part.chunks), DB_BLOB(series.data, series.size),
           DB_INT(part.losses != NULL), DB_INT(old_id));
}

static void mend_blocks(struct mending *mending)
{
    struct db *db = mending->db;
    struct db_value last_id = DB_INT(DB_RUN(db, "SELECT last_chunk FROM _store"));
    const char *sql =
        "SELECT bucket_id, host_id, event_id FROM _blocks WHERE id <= ? ORDER BY id LIMIT 1";
    for (struct block_key key;
         DB_FETCH(db, DB_QUERY(db, sql, last_id), &key.bucket_id, &key.host_id, &key.event_id);)
        mend_block(mending, key);
    change_log_flush(&mending->writer.blocks.log);
    sql = "SELECT " BLOCK_COLUMNS " FROM _outbox k WHERE id <= ? ORDER BY id";
    for (sqlite3_stmt *row; db_step(db, row = DB_QUERY(db, sql, last_id));)
        mend_unsent_part(mending, row);
    DB_RUN(db, "DELETE FROM _chunks WHERE id <= ?", last_id);
    /* A host that survives only in an index has lost its counts. */
    DB_RUN(db, "UPDATE _hosts SET sampled = max(sampled, taken),"
               " last_seen = iif(last_seen, last_seen, min(newest, unixepoch()))"
               " FROM (SELECT host_id, CAST(total(sampled) AS INTEGER) AS taken,"
               "  max(time + duration) AS newest FROM _blocks CROSS JOIN _buckets b"
               "  ON b.id = bucket_id GROUP BY 1) WHERE id = host_id");
    DB_RUN(db, "UPDATE _hosts SET lost = max(lost, count) FROM (SELECT host,"
               " CAST(total(count) AS INTEGER) AS count FROM losses GROUP BY 1) WHERE name = host");
}

/* Deletes the stacks that are noise, and hides those that no sample uses. A stack whose base is
 * lost keeps its inner frames, as do all that build on it. This leaves only the missing stacks in
 * mending->stacks. */
static void mend_stacks(struct mending *mending)
{
    struct db *db = mending->db;
    SCOPED(stack_rules) walk = {0};
    SCOPED(map) cut = {0};
    for (sqlite3_stmt *row = DB_QUERY(db, ALL_STACKS); db_step(db, row);) {
        uint64_t id = db_uint(row, 0), leaf = db_uint(row, 2), link = db_uint(row, 1);
        enum stack_verdict verdict = rules_judge_stack(db, &walk, row);
        uint64_t samples = map_get(&mending->stacks, MAP_KEY(0, id));
        if (verdict == STACK_IS_NOISE) {
            DB_RUN(db, "DELETE FROM _stacks WHERE id = ?", DB_INT(id));
            continue;
        }
        const char *callers = db_text(row, 3);
        for (uint64_t caller; id_text_next(&callers, &caller);)
            id_set_add(&mending->locations, caller);
        if (leaf && samples) {
            id_set_add(&mending->locations, leaf);
            map_remove(&mending->stacks, MAP_KEY(0, id));
        } else if (leaf) {
            DB_RUN(db, "UPDATE _stacks SET leaf = NULL WHERE id = ?", DB_INT(id));
        }
        if (verdict == STACK_LACKS_BASE ||
            (link && id_set_has(&cut, id - link % STACK_GENERATION))) {
            DB_RUN(
                db,
                "UPDATE _stacks SET link = iif(?, link, NULL), kind = kind % 16 + ? WHERE id = ?",
                DB_INT(verdict == STACK_IS_SOUND), DB_INT(STACK_KIND(0, ENDING_BAD_DATA)),
                DB_INT(id));
            id_set_add(&cut, id);
            mending->report->samples_without_stack += leaf ? (int64_t)samples : 0;
        }
    }
}

/* temp.lost lists the locations that need new frames, with what is known of them. */
static const char *const mend_frames[] = {
    "DELETE FROM _functions WHERE id NOT" IS_ID,
    /* The first row that is left of each name and module becomes their name id. */
    "UPDATE _functions SET same_as = nullif(first_id, id) FROM (SELECT id AS own_id,"
    " iif(name NOT NULL, min(id) OVER (PARTITION BY name, module), id) AS first_id FROM _functions)"
    " WHERE id = own_id",
    "CREATE TEMP TABLE lost (id INTEGER PRIMARY KEY, binary_id, address, is_return)",
    "INSERT INTO lost " UNSOUND_LOCATIONS,
    "DELETE FROM _frames WHERE id >> 8 IN (SELECT id FROM lost)",
    "DELETE FROM lost WHERE id NOT" IS_ID,
    NULL,
};

/* Has a binary's locations named again from the first that has lost something, unless the names
 * came from a better file than the binary has now. */
static const char name_again[] =
    "UPDATE _binaries SET named_location = min(named_location, first_id - 1),"
    " sent_location = min(sent_location, first_id - 1)"
    " FROM (SELECT binary_id, min(id) AS first_id FROM (SELECT binary_id, id FROM lost UNION ALL"
    "  SELECT binary_id, f.id >> 8 FROM _frames f CROSS JOIN _functions n ON n.id = function_id"
    "  WHERE file_id NOT NULL AND file_id NOT IN (SELECT id FROM _source_files)) GROUP BY 1)"
    " WHERE id = binary_id"
    " AND best_rank <= CASE state WHEN 'debuginfo' THEN 2 ELSE state = 'symbols' END";

/* Adds the locations that stacks use but that have no frames, and looks their addresses up in what
 * is left of the index. */
static void list_lost_locations(struct mending *mending)
{
    struct db *db = mending->db;
    MAP_EACH (entry, &mending->locations)
        for (uint64_t bits = entry->value; bits; bits &= bits - 1)
            DB_RUN(db,
                   "INSERT OR IGNORE INTO lost (id) SELECT ?1"
                   " WHERE NOT EXISTS (SELECT 1 FROM _frames WHERE id = ?1 * 256)",
                   DB_INT(entry->key.high * 64 + (uint64_t)__builtin_ctzll(bits)));
    AUTO_FREE packed_entries entries = {0};
    for (sqlite3_stmt *page = DB_QUERY(db, LOCATION_PAGES); db_step(db, page); entries.count = 0) {
        struct db garbled = {db->handle}; /* A bad page must not fail the transaction. */
        packed_map_read_page(&garbled, page, &entries);
        for (size_t i = 0; i < entries.count && !garbled.failed; i++)
            DB_RUN(db,
                   "UPDATE lost SET binary_id = ?, address = ?, is_return = ?"
                   " WHERE id = ? AND binary_id IS NULL",
                   DB_INT(db_int(page, 2)), DB_INT(entries.items[i].key), DB_INT(db_int(page, 3)),
                   DB_INT(entries.items[i].count));
    }
    DB_RUN(db, "DELETE FROM _maps");
    DB_RUN(db, "DELETE FROM _stack_pages");
}

/* An unknown location is put in the unknown module, at an address that no other has. */
static void add_unknown_location(struct mending *mending, struct frame_writer *frames, int64_t id)
{
    struct location_row row = {binary_table_intern(mending->db, CODE_UNKNOWN, NULL, ""),
                               (uint64_t)-id};
    frame_writer_add(frames, id, row, &(struct frame){.function = "[lost]"}, 1);
}

/* Gives frames to the lost locations, and a stack to the samples that have none. */
static void add_placeholders(struct mending *mending)
{
    struct db *db = mending->db;
    int64_t last_id =
        DB_RUN(db, "SELECT max(last_location, coalesce((SELECT max(id) >> 8 FROM _frames), 0),"
                   " coalesce((SELECT max(id) FROM lost), 0)) FROM _store");
    struct frame_writer frames;
    frame_writer_start(&frames, &mending->writer.functions);
    sqlite3_stmt *row = DB_QUERY(db, "SELECT l.id, b.id, address, is_return, kind FROM lost l"
                                     " LEFT JOIN _binaries b ON b.id = binary_id ORDER BY 1");
    for (; db_step(db, row); mending->report->locations_without_name++) {
        struct location_row location = {db_int(row, 1), db_uint(row, 2), db_uint(row, 3)};
        if (location.binary_row && !code_kind_has((enum code_kind)db_int(row, 4), CODE_IS_NAMED))
            frame_writer_add(&frames, db_int(row, 0), location, NULL, 0);
        else
            add_unknown_location(mending, &frames, db_int(row, 0));
    }
    if (mending->stacks.count > 0)
        add_unknown_location(mending, &frames, ++last_id);
    frame_writer_finish(&frames);
    /* A row that exists here has lost only its leaf, and others may build on it. */
    MAP_EACH (stack, &mending->stacks) {
        DB_RUN(
            db,
            "INSERT INTO _stacks VALUES (?1, NULL, ?2, ?3, '') ON CONFLICT DO UPDATE SET leaf = ?3",
            DB_INT(stack->key.low), DB_INT(STACK_KIND(WIRE_METHOD_NONE, ENDING_BAD_DATA)),
            DB_INT(last_id));
        mending->report->samples_without_stack += (int64_t)stack->value;
    }
    DB_RUN(db, "UPDATE _store SET last_location = ?", DB_INT(last_id));
}

/* Builds the index and the ranges of the locations. If an address has several, the first is found.
 */
static void index_locations(struct mending *mending)
{
    struct db *db = mending->db;
    struct location_table *table = &mending->writer.locations;
    struct db_value last_id = DB_INT(DB_RUN(db, "SELECT last_location FROM _store"));
    table->index.is_loaded = true; /* Loading it would restart the query below. */
    for (sqlite3_stmt *row = frame_table_query_locations(db, 1, last_id.integer);
         db_step(db, row);) {
        struct location_row location = {db_int(row, 1), db_uint(row, 2), db_uint(row, 3)};
        location_table_restore(table, db_int(row, 0), location);
        location_table_flush(table);
    }
    id_index_write(&table->index, 0);
    DB_RUN(db, "UPDATE _store SET last_location = ?1, indexed_location = ?1", last_id);
    DB_RUN(db, "UPDATE _changes SET last_location = ?", last_id);
    DB_RUN(db,
           "UPDATE _binaries SET last_location = coalesce((SELECT max(last_id) FROM _location_runs"
           "  WHERE binary_id = _binaries.id), 0), named_location = min(named_location, ?1),"
           " sent_location = min(sent_location, ?1)",
           last_id);
}

static void mend_locations(struct mending *mending)
{
    struct db *db = mending->db;
    run_all(db, mend_frames);
    list_lost_locations(mending);
    DB_RUN(db, name_again);
    DB_RUN(db, "UPDATE _functions SET file_id = NULL"
               " WHERE file_id NOT IN (SELECT id FROM _source_files)");
    add_placeholders(mending);
    index_locations(mending);
}

/* Rows that were noise may have raised the counters of AUTOINCREMENT. SQLite goes on from a table's
 * highest id if it has no counter, but the store reads that of _stacks itself. */
static const char *const mend_counters[] = {
    "DELETE FROM sqlite_sequence WHERE name GLOB '_*' AND (typeof(seq) != 'integer' OR seq "
    "NOT" IS_ID " OR rowid NOT IN (SELECT min(rowid) FROM sqlite_sequence GROUP BY name))",
    "INSERT INTO sqlite_sequence SELECT '_stacks', coalesce((SELECT max(id) FROM _stacks"
    " WHERE id" IS_ID
    "), 0) WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = '_stacks')",
    NULL,
};

bool store_reconcile(struct db *db, struct repair_report *report, struct error *err)
{
    SCOPED(mending) mending = {db, report};
    DB_RUN(db, "BEGIN");
    run_all(db, prepare_tables);
    run_all(db, mend_counters);
    mend_events(db);
    mend_binaries(db);
    delete_garbled_chunks(db);
    sample_writer_init(&mending.writer, db, 1);
    mend_blocks(&mending);
    ARRAY_EACH (table, report->tables)
        report->has_uncounted_losses |= strcmp(table->name, "_blocks") == 0 ||
                                        strcmp(table->name, "_buckets") == 0 ||
                                        strcmp(table->name, "_coverage") == 0; /* Of version 1. */
    span_table_complete(db);
    mend_stacks(&mending);
    mend_locations(&mending);
    sample_writer_flush(&mending.writer);
    if (!db_end(db, err))
        return false;
    struct summary *summary = summary_create(&mending.writer);
    bool ok = summary_finish(summary, err);
    summary_destroy(summary);
    if (!ok)
        return false;
    DB_RUN(db, "BEGIN");
    DB_RUN(db, "PRAGMA incremental_vacuum");
    return db_end(db, err);
}
