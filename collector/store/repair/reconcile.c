/* The mending goes from the samples inwards: blocks, then the stacks that they use, then those
 * stacks' locations. Whatever a surviving sample refers to is replaced by a placeholder if it is
 * lost. Indexes, ranges of locations and the summary only repeat other tables, and are built anew.
 */
#include "collector/store/repair/reconcile.h"

#include "collector/store/summary/summary.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/id_set.h"

struct mending {
    struct db *db;
    struct repair_report *report;
    struct sample_writer writer;
    struct map stacks;    /* Maps the id of each stack that is in use to its number of samples. */
    struct map locations; /* The set of those that sound stacks use. */
    int64_t unknown_binary;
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

#define IS_ID(column) "(typeof(" column ") = 'integer' AND " column " BETWEEN 1 AND 1 << 38)"

static const char *const prepare_tables[] = {
    "DELETE FROM _maps",
    "DELETE FROM _changes",
    "DELETE FROM _old_names",
    "DELETE FROM _hot_functions",
    "DELETE FROM _hot_stacks",
    "DELETE FROM _location_runs",
    "DELETE FROM _events WHERE NOT " IS_ID("id") " OR id NOT IN"
                                                 " (SELECT min(id) FROM _events GROUP BY name)",
    "UPDATE _events SET is_secondary = 1, count = 0, weight = 0, floor_weight = 0, floor_count = 0,"
    " is_refilling = 0, unit = iif(unit = '', 'count', unit),"
    " aggregation = iif(aggregation = '', 'sum', aggregation)",
    "UPDATE _buckets SET ages_from = max(time + duration, imported_at) WHERE ages_from = 0",
    "DELETE FROM _series WHERE workload_id NOT IN (SELECT id FROM _workloads) OR NOT " IS_ID("id"),
    "UPDATE _binaries SET name = '[lost]', state = 'missing' WHERE state = ''",
    "UPDATE _binaries SET origin = NULL, state = 'missing'"
    " WHERE origin IS NOT NULL AND id NOT IN (SELECT binary_id FROM _files)",
    "DELETE FROM _files WHERE binary_id NOT IN (SELECT id FROM _binaries)",
    "DELETE FROM _stacks WHERE NOT " IS_ID("id"),
    "DELETE FROM _blocks WHERE NOT " IS_ID("id") " OR bucket_id NOT IN (SELECT id FROM _buckets)",
    "DELETE FROM _outbox WHERE bucket_id NOT IN (SELECT id FROM _buckets)",
    /* A block that survives only in an index has lost its count of chunks. It gets those before it
     * that no other block has, as far as they are of its host and event. */
    "UPDATE _blocks SET chunks = id - max("
    " coalesce((SELECT max(id) FROM _blocks b WHERE b.id < _blocks.id), 0),"
    " coalesce((SELECT max(id) FROM _outbox o WHERE o.id < _blocks.id), 0))"
    " WHERE thinned_by < 1 OR chunks NOT BETWEEN 0 AND id",
    "DELETE FROM _chunks WHERE NOT (iif(entries IS NULL, unit > 0, json_valid(entries)"
    "  AND entries GLOB iif(unit, '[[][0-9]*', '{\"[0-9]*') AND entries NOT GLOB "
    "'*[^]0-9\",:{}[]*')"
    " AND span BETWEEN 1 AND 1 << 31 AND unit >= 0 AND " IS_ID("base") " AND " IS_ID(
        "series_id") ")",
    "INSERT OR IGNORE INTO _hosts (id, name, imported, last_seen, clock_skew, sampled, lost)"
    " SELECT DISTINCT host_id, '[lost ' || host_id || ']', 1, 0, 0, 0, 0 FROM _blocks",
    "INSERT OR IGNORE INTO _events (id, name, unit, aggregation, is_wait)"
    " SELECT DISTINCT event_id, '[lost ' || event_id || ']', 'count', 'sum', 0 FROM _blocks",
    "UPDATE _store SET indexed_location = 0, indexed_function = 0, summarized_change = 0,"
    " summarized_location = 0, recount_stack = 0, is_summary_broken = 0,"
    " has_thinned = EXISTS (SELECT 1 FROM _chunks WHERE variance NOT NULL),"
    " last_chunk = max(last_chunk, coalesce((SELECT max(id) FROM _blocks), 0),"
    "  coalesce((SELECT max(id) FROM _outbox), 0), (SELECT sent_block FROM _forwarding))",
    "DELETE FROM _chunks WHERE id > (SELECT last_chunk FROM _store)",
    NULL,
};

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

/* Writes the block again, with only its sound rows. */
static void mend_block(struct mending *mending, struct block_key key)
{
    struct block_table *table = &mending->writer.blocks;
    SCOPED(block) block = {0};
    if (!block_table_find(table, key, &block))
        return;
    if (!json_is_object(block.losses))
        json_decref(TAKE(block.losses));
    size_t kept = 0;
    uint64_t stored = 0, series_id = 0;
    bool is_sound = false;
    ARRAY_EACH (row, block.rows) {
        is_sound =
            row->series_id == series_id ? is_sound : mend_series(mending, key, row->series_id);
        series_id = row->series_id;
        if (!is_sound || row->stack_id >> 38 || (row->count | row->weight) > INT64_MAX)
            continue;
        *map_slot(&mending->stacks, MAP_KEY(0, row->stack_id)) += row->count;
        stored = db_saturating_add(stored, row->count);
        block.rows.items[kept++] = *row;
    }
    block.rows.count = kept;
    count_losses(mending, &block, stored);
    DB_RUN(mending->db, "DELETE FROM _blocks WHERE id = ?", DB_INT(block.id));
    block_delete_chunks(mending->db, &block);
    block_merge_rows(&block);
    block_table_insert(table, &block);
    change_log_add(&table->log, &block, false);
}

static void mend_blocks(struct mending *mending)
{
    struct db *db = mending->db;
    int64_t last_id = DB_RUN(db, "SELECT last_chunk FROM _store");
    const char *sql =
        "SELECT bucket_id, host_id, event_id FROM _blocks WHERE id <= ? ORDER BY id LIMIT 1";
    for (struct block_key key; DB_FETCH(db, DB_QUERY(db, sql, DB_INT(last_id)), &key.bucket_id,
                                        &key.host_id, &key.event_id);)
        mend_block(mending, key);
    change_log_flush(&mending->writer.blocks.log);
    DB_RUN(db,
           "DELETE FROM _chunks WHERE id <= ? AND id NOT IN (SELECT c.id FROM _outbox o"
           " CROSS JOIN _chunks c ON c.id > o.id - o.chunks AND c.id <= o.id)",
           DB_INT(last_id));
    DB_RUN(
        db,
        "UPDATE _hosts SET sampled = max(sampled, stored) FROM (SELECT host_id,"
        " CAST(total(sampled) AS INTEGER) AS stored FROM _blocks GROUP BY 1) WHERE id = host_id");
}

/* Returns whether the text is a list of ids as the column `callers` has them. */
static bool is_id_list(const char *text)
{
    for (uint64_t id; *text == ',' && text[1] != '0' && id_text_next(&text, &id) && !(id >> 38);)
        if (!*text)
            return true;
    return false;
}

/* Returns the length of the row's chain, or -1 if the row or its base is unsound. `chains` maps the
 * id of each sound row with callers to the length of its chain plus one. */
static int64_t chain_length(struct db *db, sqlite3_stmt *row, const struct map *chains)
{
    int64_t id = db_int(row, 0), link = db_int(row, 1), distance = link % STACK_GENERATION;
    if ((*db_text(row, 3) && !is_id_list(db_text(row, 3))) || db_uint(row, 2) >> 38 ||
        db_uint(row, 4) >> 8)
        return -1;
    if (sqlite3_column_type(row, 1) == SQLITE_NULL)
        return 0;
    int64_t length = (int64_t)map_get(chains, MAP_KEY(0, id - distance));
    bool fits = link >= STACK_GENERATION && distance <= id % STACK_GENERATION &&
                DB_RUN(db, "SELECT substr(callers, -?1, 1) = ',' FROM _stacks WHERE id = ?2",
                       DB_INT(link / STACK_GENERATION), DB_INT(id - distance));
    return fits && length > 0 && length <= STACK_MAX_LINKS ? length : -1;
}

/* Deletes the stacks that cannot be put together, and hides those that no sample uses. */
static void check_stacks(struct mending *mending)
{
    struct db *db = mending->db;
    SCOPED(map) chains = {0};
    sqlite3_stmt *row = DB_QUERY(db, "SELECT id, link, leaf, callers, kind FROM _stacks");
    while (db_step(db, row)) {
        struct map_key key = MAP_KEY(0, db_int(row, 0));
        int64_t length = chain_length(db, row, &chains);
        bool is_used = map_get(&mending->stacks, key);
        if (length < 0 || (is_used && db_int(row, 2) <= 0)) {
            DB_RUN(db, "DELETE FROM _stacks WHERE id = ?", DB_INT(key.low));
            continue;
        }
        const char *callers = db_text(row, 3);
        if (*callers)
            map_put(&chains, key, (uint64_t)length + 1);
        for (uint64_t id; id_text_next(&callers, &id);)
            id_set_add(&mending->locations, id);
        if (is_used) {
            id_set_add(&mending->locations, db_uint(row, 2));
            map_remove(&mending->stacks, key);
        } else if (db_int(row, 2)) {
            DB_RUN(db, "UPDATE _stacks SET leaf = NULL WHERE id = ?", DB_INT(key.low));
        }
    }
}

/* A location needs frames from level 0 up to one that is not inlined, all of one binary. */
static const char *const mend_frames[] = {
    "UPDATE _functions SET file_id = NULL WHERE file_id NOT IN (SELECT id FROM _source_files)",
    "DELETE FROM _functions WHERE NOT " IS_ID("id") " OR typeof(start) != 'integer'",
    /* The first row that is left of each name and module becomes their name id. */
    "UPDATE _functions SET same_as = nullif(first_id, id) FROM (SELECT id AS own_id,"
    " iif(name NOT NULL, min(id) OVER (PARTITION BY name, module), id) AS first_id FROM _functions)"
    " WHERE id = own_id",
    "DELETE FROM _frames WHERE id >> 8 IN (SELECT f.id >> 8 FROM _frames f"
    " LEFT JOIN _functions n ON n.id = f.function_id GROUP BY 1"
    " HAVING NOT coalesce(count(*) = max(f.id) % 256 + 1 AND count(n.id) = count(*)"
    "  AND NOT min(inlined) AND min(binary_id) = max(binary_id) AND " IS_ID(
        "f.id >> 8") "  AND min(binary_id IN (SELECT id FROM _binaries) AND typeof(place) = "
                     "'integer'), 0))",
    NULL,
};

/* A lost location is put in the unknown module, at an address that no other has. */
static void add_lost_location(struct mending *mending, struct frame_writer *frames, int64_t id)
{
    struct location_row row = {mending->unknown_binary, (uint64_t)-id};
    frame_writer_add(frames, id, row, &(struct frame){.function = "[lost]"}, 1);
}

static void mend_locations(struct mending *mending)
{
    struct db *db = mending->db;
    run_all(db, mend_frames);
    mending->unknown_binary = binary_table_intern(db, CODE_UNKNOWN, NULL, "");
    int64_t last_id = DB_RUN(db, "SELECT max(last_location, coalesce((SELECT max(id) >> 8"
                                 " FROM _frames), 0)) FROM _store");
    struct frame_writer frames;
    frame_writer_start(&frames, &mending->writer.functions);
    MAP_EACH (entry, &mending->locations) {
        for (uint64_t bits = entry->value; bits; bits &= bits - 1) {
            int64_t id = (int64_t)entry->key.high * 64 + __builtin_ctzll(bits);
            last_id = MAX(last_id, id);
            if (DB_RUN(db, "SELECT 1 FROM _frames WHERE id = ? * 256", DB_INT(id)))
                continue;
            add_lost_location(mending, &frames, id);
            mending->report->locations_without_name++;
        }
    }
    if (mending->stacks.count > 0)
        add_lost_location(mending, &frames, ++last_id);
    frame_writer_finish(&frames);
    MAP_EACH (stack, &mending->stacks) {
        DB_RUN(db, "INSERT INTO _stacks VALUES (?, NULL, ?, ?, '')", DB_INT(stack->key.low),
               DB_INT(STACK_KIND(WIRE_METHOD_NONE, ENDING_BAD_DATA)), DB_INT(last_id));
        mending->report->samples_without_stack += (int64_t)stack->value;
    }

    DB_RUN(db, "UPDATE _store SET last_location = 0");
    for (sqlite3_stmt *row = frame_table_query_locations(db, 1, last_id); db_step(db, row);) {
        struct location_row location = {db_int(row, 1), db_uint(row, 2), db_uint(row, 3)};
        location_table_restore(&mending->writer.locations, db_int(row, 0), location);
        location_table_flush(&mending->writer.locations);
    }
    DB_RUN(db, "UPDATE _store SET last_location = ?", DB_INT(last_id));
    DB_RUN(db, "UPDATE _changes SET last_location = ?", DB_INT(last_id));
    DB_RUN(db, "UPDATE _binaries SET last_location = coalesce((SELECT max(last_id)"
               " FROM _location_runs WHERE binary_id = _binaries.id), 0)");
}

bool store_reconcile(struct db *db, struct repair_report *report, struct error *err)
{
    SCOPED(mending) mending = {db, report};
    DB_RUN(db, "BEGIN");
    run_all(db, prepare_tables);
    sample_writer_init(&mending.writer, db, 1);
    mend_blocks(&mending);
    ARRAY_EACH (table, report->tables)
        report->has_uncounted_losses |= strcmp(table->name, "_blocks") == 0 ||
                                        strcmp(table->name, "_buckets") == 0 ||
                                        strcmp(table->name, "_coverage") == 0; /* Of version 1. */
    check_stacks(&mending);
    mend_locations(&mending);
    sample_writer_flush(&mending.writer);
    if (!db_end(db, err))
        return false;
    struct summary *summary = summary_create(&mending.writer);
    bool ok = summary_finish(summary, err);
    summary_destroy(summary);
    return ok;
}
