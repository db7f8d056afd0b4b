/* The tables of version 1 are in schema/version-1.sql. Those that are not copied as they are:
 *
 *   _locations, _frames, _functions, _source_files
 *       A location has a row of its own. Its frames have their binary, file and name ids, or for
 *       lack of a name the offset `start`.
 *   _stacks
 *       Each has all its location ids, as a JSON array with the leaf first.
 *   _blocks, _coverage, _losses
 *       A bucket, host and event can have several blocks, whose samples add up. A block is varints,
 *       in groups of a series id, a unit, a length in bytes, and entries. An entry is its stack id
 *       minus the previous one, a count and, if the unit is 0, a weight.
 *   _outbox
 *       It has the additions to _coverage and _losses that have not been forwarded.
 *   _samples, _totals, _stack_pages
 *       These only repeat the others. */
#include "collector/store/migrate/version_1.h"

#include "collector/profile/names.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/summary/summary.h"
#include "collector/store/tables/id_set.h"
#include "collector/store/tables/span_table.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    TRANSACTION_ROWS = 1 << 18,
    LOG_GAP_MS = 5000,
    /* The id that counts as forwarded last, if anything has been. No block gets it. */
    SENT_BLOCK = 1,
};

struct copy {
    struct db *old, *new;
    struct sample_writer writer;
    struct summary *summary; /* NULL if the old database is damaged. */
    struct error *err;
    struct map anonymous_locations; /* The set of those in CODE_ANONYMOUS. */
    size_t rows;                    /* Those in the open transaction. */
    const char *step;
    int64_t logged_ms;
};

static void copy_deinit(struct copy *copy)
{
    summary_destroy(copy->summary);
    sample_writer_deinit(&copy->writer);
    map_deinit(&copy->anonymous_locations);
}

static void show_progress(struct copy *copy, const char *step, int64_t done, int64_t all)
{
    double percent = 100.0 * (double)done / (double)MAX(all, 1);
    if (step == copy->step && clock_monotonic_ms() - copy->logged_ms < LOG_GAP_MS) {
        log_progress("migrating %s: %.0f%%", step, percent);
        return;
    }
    log_info("migrating %s: %.0f%%", step, percent);
    copy->step = step;
    copy->logged_ms = clock_monotonic_ms();
}

/* Commits what has been copied, and updates the summary. */
static bool commit(struct copy *copy)
{
    copy->rows = 0;
    sample_writer_flush(&copy->writer);
    if (copy->old->failed)
        return db_end(copy->old, copy->err);
    if (!db_end(copy->new, copy->err) ||
        (copy->summary && !summary_finish(copy->summary, copy->err)))
        return false;
    DB_RUN(copy->new, "BEGIN");
    return true;
}

/* Counts copied rows, and commits if they are many. */
static bool advance(struct copy *copy, size_t rows, const char *step, int64_t done, int64_t all)
{
    copy->rows += rows;
    if (step != copy->step || copy->rows >= TRANSACTION_ROWS)
        show_progress(copy, step, done, all);
    return (copy->rows < TRANSACTION_ROWS && !copy->new->failed) || commit(copy);
}

/* Copies the rows of a table that the new database has with the same columns, or with more. */
static void copy_table(struct copy *copy, const char *table)
{
    SCOPED_BUFFER names = {0}, parameters = {0};
    sqlite3_stmt *column = DB_QUERY(
        copy->old, "SELECT printf('\"%w\"', name) FROM pragma_table_info(?)", DB_TEXT(table));
    while (db_step(copy->old, column)) {
        buffer_printf(&names, "%s%s", names.size ? ", " : "", db_text(column, 0));
        buffer_append_string(&parameters, parameters.size ? ", ?" : "?");
    }
    char *select = sqlite3_mprintf("SELECT %s FROM \"%w\"", buffer_string(&names), table);
    char *insert = sqlite3_mprintf("INSERT INTO \"%w\" (%s) VALUES (%s)", table,
                                   buffer_string(&names), buffer_string(&parameters));
    sqlite3_stmt *from = db_prepare_once(copy->old, select),
                 *to = db_prepare_once(copy->new, insert);
    while (!copy->new->failed && db_step(copy->old, from)) {
        for (int i = 0; i < sqlite3_column_count(from); i++)
            sqlite3_bind_value(to, i + 1, sqlite3_column_value(from, i));
        db_finish(copy->new, to);
    }
    sqlite3_finalize(from);
    sqlite3_finalize(to);
    sqlite3_free(select);
    sqlite3_free(insert);
}

static void copy_small_tables(struct copy *copy)
{
    static const char *const tables[] = {"_hosts", "_received",  "_parked", "_binaries", "_files",
                                         "_needs", "_workloads", "_series", "_buckets"};
    struct db *old = copy->old, *new = copy->new;
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        copy_table(copy, tables[i]);
    sqlite3_stmt *row = DB_QUERY(old, "SELECT id, created FROM _store");
    while (db_step(old, row)) {
        struct cursor id = db_blob(row, 0);
        DB_RUN(new, "UPDATE _store SET id = ?, created = ?, last_chunk = ?",
               DB_BLOB(id.at, id.left), DB_INT(db_int(row, 1)), DB_INT(SENT_BLOCK));
    }
    /* An event is first stored under the next free id, which is never above its own. */
    for (row = DB_QUERY(old, "SELECT id, name FROM _events ORDER BY id"); db_step(old, row);)
        DB_RUN(new, "UPDATE _events SET id = ? WHERE id = ?", DB_INT(db_int(row, 0)),
               DB_INT(dimensions_event(&copy->writer.dimensions, db_text(row, 1))));
    row = DB_QUERY(old, "SELECT has_begun, is_on, sent_block > 0, attempt, dropped, last_error"
                        " FROM _forwarding");
    while (db_step(old, row))
        DB_RUN(new,
               "UPDATE _forwarding SET has_begun = ?, is_on = ?, sent_block = ?, attempt = ?,"
               " dropped = ?, last_error = nullif(?, '')",
               DB_INT(db_int(row, 0)), DB_INT(db_int(row, 1)), DB_INT(db_int(row, 2) * SENT_BLOCK),
               DB_INT(db_int(row, 3)), DB_INT(db_int(row, 4)), DB_TEXT(db_text(row, 5)));
}

/* Keeps the ids of rows that were deleted from being given out again. */
static void copy_sequences(struct copy *copy)
{
    sqlite3_stmt *row = DB_QUERY(copy->old, "SELECT name, seq FROM sqlite_sequence"
                                            " WHERE name NOT IN ('_blocks', '_outbox')");
    while (db_step(copy->old, row)) {
        struct db_value name = DB_TEXT(db_text(row, 0)), last_id = DB_INT(db_int(row, 1));
        if (strcmp(name.bytes, "_locations") == 0) {
            DB_RUN(copy->new, "UPDATE _store SET last_location = max(last_location, ?)", last_id);
            continue;
        }
        DB_RUN(copy->new, "DELETE FROM sqlite_sequence WHERE name = ?1 AND seq <= ?2", name,
               last_id);
        DB_RUN(copy->new,
               "INSERT INTO sqlite_sequence SELECT ?1, ?2"
               " WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = ?1)",
               name, last_id);
    }
}

typedef ARRAY(struct frame) frame_list;

/* Reads a location's frames. It reads none if the location has never been looked up. */
static void read_frames(struct db *old, sqlite3_stmt *location, struct names *strings,
                        frame_list *frames)
{
    frames->count = 0;
    sqlite3_stmt *row = DB_QUERY(
        old,
        "SELECT n.name, n.symbol, (SELECT path FROM _source_files WHERE id = file_id), line, start"
        " FROM _frames f LEFT JOIN _functions n ON n.id = f.function_id"
        " WHERE f.id BETWEEN ?1 * 256 AND ?1 * 256 + 255",
        DB_INT(db_int(location, 0)));
    while (db_step(old, row))
        ARRAY_PUSH(*frames, (struct frame){.function = names_copy(strings, db_text(row, 0)),
                                           .symbol = names_copy(strings, db_text(row, 1)),
                                           .file = names_copy(strings, db_text(row, 2)),
                                           .line = (uint32_t)db_int(row, 3),
                                           .start = db_uint(row, 4)});
    const struct frame *first = frames->items;
    if (frames->count == 1 && !db_int(location, 4) && !*first->function && !*first->file &&
        !first->line && first->start == db_uint(location, 2))
        frames->count = 0;
}

static bool copy_locations(struct copy *copy)
{
    struct db *old = copy->old;
    int64_t last_id = DB_RUN(old, "SELECT max(id) FROM _locations");
    AUTO_FREE frame_list frames = {0};
    sqlite3_stmt *row =
        DB_QUERY(old, "SELECT l.id, binary_id, address, is_return,"
                      " l.id <= named_location, kind FROM _locations l"
                      " CROSS JOIN _binaries b ON b.id = l.binary_id ORDER BY l.id");
    for (bool has_row = db_step(old, row); has_row;) {
        SCOPED(names) strings = {0};
        struct frame_writer writer;
        frame_writer_start(&writer, &copy->writer.functions);
        size_t count = 0;
        int64_t id = 0;
        for (; has_row && count < TRANSACTION_ROWS / 16; has_row = db_step(old, row), count++) {
            id = db_int(row, 0);
            struct location_row location = {db_int(row, 1), db_uint(row, 2), db_uint(row, 3)};
            read_frames(old, row, &strings, &frames);
            if (db_int(row, 5) == CODE_ANONYMOUS)
                id_set_add(&copy->anonymous_locations, (uint64_t)id);
            location_table_restore(&copy->writer.locations, id, location);
            frame_writer_add(&writer, id, location, frames.items, frames.count);
        }
        frame_writer_finish(&writer);
        if (!advance(copy, count * 4, "frames (step 1 of 3)", id, last_id))
            return false;
    }
    return true;
}

static bool copy_stacks(struct copy *copy)
{
    struct db *old = copy->old;
    int64_t first_id = DB_RUN(old, "SELECT min(id) FROM _stacks");
    int64_t last_id = DB_RUN(old, "SELECT max(id) FROM _stacks");
    AUTO_FREE id_list locations = {0};
    sqlite3_stmt *row = DB_QUERY(old, "SELECT id, method, ending, locations FROM _stacks");
    while (db_step(old, row)) {
        const char *text = db_text(row, 3);
        locations.count = 0;
        unsigned kind = (unsigned)STACK_KIND(db_int(row, 1), db_int(row, 2));
        for (uint64_t id; id_text_next(&text, &id);) {
            ARRAY_PUSH(locations, id);
            if (copy->anonymous_locations.count > 0 && id_set_has(&copy->anonymous_locations, id))
                kind |= STACK_MAY_HAVE_LANGUAGE;
        }
        id_list_reverse(&locations);
        if (locations.count > 0)
            stack_table_restore(copy->writer.stacks, db_int(row, 0), kind, locations.items,
                                locations.count);
        if (!advance(copy, 1, "stacks (step 2 of 3)", db_int(row, 0) - first_id,
                     last_id - first_id))
            return false;
    }
    return true;
}

/* Returns false if the block is cut short. */
static bool unpack_rows(struct cursor groups, struct block *block)
{
    while (groups.left > 0) {
        struct thinning_row row = {.series_id = cursor_varint(&groups)};
        uint64_t unit = cursor_varint(&groups);
        struct cursor entries = cursor_split(&groups, cursor_varint(&groups));
        while (entries.left > 0 && !entries.failed) {
            row.stack_id += cursor_varint(&entries);
            row.count = cursor_varint(&entries);
            row.weight = unit ? row.count * unit : cursor_varint(&entries);
            if (row.count > 0 && !entries.failed)
                ARRAY_PUSH(block->rows, row);
        }
        if (entries.failed || groups.failed)
            return false;
    }
    return true;
}

static uint64_t count_samples(const struct block *block)
{
    uint64_t count = 0;
    ARRAY_EACH (row, block->rows)
        count += row->count;
    return count;
}

static uint64_t distance(uint64_t left, uint64_t right)
{
    return left > right ? left - right : right - left;
}

/* If a damaged database's blocks do not add up to what was sampled, this takes the same rows from
 * _samples, if those come closer. */
static void recover_rows(struct db *old, struct block *block, uint64_t lost)
{
    uint64_t count = count_samples(block);
    if (count + lost == block->coverage.sampled)
        return;
    SCOPED(block) twin = {0};
    sqlite3_stmt *row = DB_QUERY(
        old,
        "SELECT stack_id, series_id, count, weight FROM _samples WHERE bucket_id = ? AND count > 0"
        " AND +series_id IN (SELECT s.id FROM _workloads w CROSS JOIN _series s"
        "  ON workload_id = w.id WHERE host_id = ? AND event_id = ?)",
        DB_INT(block->key.bucket_id), DB_INT(block->key.host_id), DB_INT(block->key.event_id));
    while (db_step(old, row))
        ARRAY_PUSH(twin.rows, (struct thinning_row){db_uint(row, 0), db_uint(row, 1),
                                                    db_uint(row, 2), db_uint(row, 3)});
    uint64_t twin_count = count_samples(&twin), expected = block->coverage.sampled - lost;
    if (block->has_coverage ? distance(twin_count, expected) >= distance(count, expected)
                            : twin_count < count)
        return;
    block->rows.count = 0;
    block_add(block, &twin, 0);
}

#define WHERE_KEY " WHERE bucket_id = ?1 AND host_id = ?2 AND event_id = ?3"

/* Version 1 forwarded samples apart from their coverage. So if forwarding has begun, the block
 * counts as sent, and whatever is not goes to _outbox. Returns the block's number of rows. */
static size_t copy_block(struct copy *copy, struct block_key key, bool is_forwarded)
{
    struct db *old = copy->old;
    const struct db_value values[] = {DB_INT(key.bucket_id), DB_INT(key.host_id),
                                      DB_INT(key.event_id)};
    SCOPED(block) block = {key, .is_sent = is_forwarded};
    SCOPED(block) unsent = {key};
    sqlite3_stmt *row =
        db_query(old, "SELECT hz, watched_ms, first_ms, end_ms, sampled FROM _coverage" WHERE_KEY,
                 values, 3);
    while (db_step(old, row))
        block_add_coverage(&block,
                           (struct block_coverage){db_int(row, 0), db_int(row, 1), db_int(row, 2),
                                                   db_int(row, 3), db_uint(row, 4)});
    row = db_query(old,
                   "SELECT reason, count FROM _losses" WHERE_KEY
                   " AND time = (SELECT time FROM _buckets WHERE id = ?1)",
                   values, 3);
    uint64_t lost = 0;
    for (; db_step(old, row); lost += db_uint(row, 1))
        block_add_loss(&block, db_text(row, 0), db_uint(row, 1));
    row = db_query(
        old, "SELECT entries, is_sent OR id <= sent_block FROM _blocks, _forwarding" WHERE_KEY,
        values, 3);
    while (db_step(old, row)) {
        if (!unpack_rows(db_blob(row, 0), &block) && copy->summary)
            db_fail_damaged(old, "a block of samples is cut short");
        if (is_forwarded && !db_int(row, 1))
            unpack_rows(db_blob(row, 0), &unsent);
    }
    if (!copy->summary)
        recover_rows(old, &block, lost);

    struct block_table *table = &copy->writer.blocks;
    block_merge_rows(&unsent);
    if (unsent.rows.count > 0)
        block_table_insert_unsent(table, &unsent);
    block_merge_rows(&block);
    change_log_add(&table->log, &block, false);
    block_table_insert(table, &block);
    return block.rows.count;
}

static bool copy_blocks(struct copy *copy)
{
    struct db *old = copy->old;
    bool is_forwarded = DB_RUN(old, "SELECT has_begun FROM _forwarding");
    int64_t done = 0, all = DB_RUN(old, "SELECT count(*) FROM _coverage");
    sqlite3_stmt *row = DB_QUERY(old, "SELECT bucket_id, host_id, event_id FROM _coverage UNION"
                                      " SELECT bucket_id, host_id, event_id FROM _blocks"
                                      " ORDER BY 1, 2, 3");
    for (; db_step(old, row); done++) {
        struct block_key key = {db_int(row, 0), db_int(row, 1), db_int(row, 2)};
        size_t rows = copy_block(copy, key, is_forwarded);
        if (!advance(copy, rows + 1, "samples (step 3 of 3)", MIN(done, all), all))
            return false;
    }
    return true;
}

/* Copies the coverage and losses that have not been forwarded, each to the narrowest bucket that
 * has its time now. */
static void copy_outbox(struct copy *copy)
{
    struct db *old = copy->old;
    sqlite3_stmt *row = DB_QUERY(
        old, "SELECT b.id, host_id, event_id, (o.time - b.time) * 1000, hz, watched_ms, first_ms,"
             " end_ms, count, reason FROM _outbox o CROSS JOIN _buckets b ON b.id = ("
             "  SELECT n.id FROM _buckets n CROSS JOIN _coverage c"
             "  ON (c.bucket_id, c.host_id, c.event_id) = (n.id, o.host_id, o.event_id)"
             "  WHERE n.time <= o.time AND n.time + n.duration > o.time"
             "  AND +n.ages_from >= o.ages_from ORDER BY n.time DESC LIMIT 1) ORDER BY o.id");
    while (db_step(old, row)) {
        SCOPED(block) part = {{db_int(row, 0), db_int(row, 1), db_int(row, 2)}};
        int64_t shift_ms = db_int(row, 3);
        if (sqlite3_column_type(row, 9) != SQLITE_NULL)
            block_add_loss(&part, db_text(row, 9), db_uint(row, 8));
        else
            block_add_coverage(&part, (struct block_coverage){
                                          db_int(row, 4), db_int(row, 5), db_int(row, 6) + shift_ms,
                                          db_int(row, 7) + shift_ms, db_uint(row, 8)});
        block_table_insert_unsent(&copy->writer.blocks, &part);
    }
}

/* Lists what a user has added, tables first. The last column says whether it is an index or trigger
 * on one of farstack's tables. */
static const char users_objects[] =
    "SELECT s.name, sql, l.type, instr(?1, 'CREATE TABLE ' || tbl_name || ' (')"
    " FROM sqlite_schema s LEFT JOIN pragma_table_list l ON (l.schema, l.name) = ('main', s.name)"
    " WHERE sql NOT NULL AND s.name NOT GLOB 'sqlite_*'"
    " AND NOT instr(?1, 'CREATE ' || upper(s.type) || ' ' || s.name || ' ')"
    " AND NOT (s.type = 'view' AND s.name IN ('samples', 'stacks', 'stack_frames',"
    "  'stack_functions', 'hot_stacks', 'hot_functions', 'hosts', 'coverage', 'losses', 'binaries',"
    "  '_named_frames', '_distinct_frames', '_described_binaries'))"
    " ORDER BY s.type != 'table', s.type = 'trigger', s.rowid";

static void run_once(struct db *db, const char *sql)
{
    sqlite3_stmt *statement = db_prepare_once(db, sql);
    db_finish(db, statement);
    sqlite3_finalize(statement);
}

static void warn_if_broken(struct db *db, const char *view)
{
    char *sql = sqlite3_mprintf("SELECT * FROM \"%w\" LIMIT 0", view);
    if (!db->failed && sqlite3_exec(db->handle, sql, NULL, NULL, NULL) != SQLITE_OK)
        log_warning("the view %s is kept, but does not work with the new tables: %s", view,
                    sqlite3_errmsg(db->handle));
    sqlite3_free(sql);
}

/* Copies the tables, views, indexes and triggers that a user has added to the database. */
static void copy_users_objects(struct copy *copy)
{
    struct db *old = copy->old, *new = copy->new;
    sqlite3_stmt *row = DB_QUERY(old, users_objects, DB_TEXT(schema_version_1[0]));
    while (!new->failed && db_step(old, row)) {
        const char *name = db_text(row, 0), *type = db_text(row, 2);
        if (db_int(row, 3)) {
            log_warning("leaving out what was added to a private table: %s", db_text(row, 1));
            continue;
        }
        /* A virtual table creates its shadow tables, and may put rows in them. */
        bool is_shadow = strcmp(type, "shadow") == 0;
        char *sql = sqlite3_mprintf("DELETE FROM \"%w\"", name);
        run_once(new, is_shadow ? sql : db_text(row, 1));
        sqlite3_free(sql);
        if (new->failed &&new->error.kind == ERROR_INPUT)
            error_wrap(&new->error, "rename or drop %s, which is not farstack's own", name);
        if (is_shadow || strcmp(type, "table") == 0)
            copy_table(copy, name);
    }
    row = DB_QUERY(old, users_objects, DB_TEXT(schema_version_1[0]));
    while (db_step(old, row))
        if (strcmp(db_text(row, 2), "view") == 0)
            warn_if_broken(new, db_text(row, 0));
}

bool version_1_copy(struct db *old, struct db *new, bool is_damaged, struct error *err)
{
    SCOPED(copy) copy = {old, new, .err = err};
    sample_writer_init(&copy.writer, new, 1);
    copy.summary = is_damaged ? NULL : summary_create(&copy.writer);
    DB_RUN(old, "BEGIN");
    DB_RUN(new, "BEGIN");
    copy_users_objects(&copy);
    copy_small_tables(&copy);
    if (!commit(&copy) || !copy_locations(&copy) || !copy_stacks(&copy) || !copy_blocks(&copy))
        return false;
    copy_outbox(&copy);
    span_table_complete(new);
    if (!commit(&copy))
        return false;
    copy_sequences(&copy);
    return db_end(new, err) && db_end(old, err);
}

/* Lists the locations that lack some of their frames or names, and their binaries. */
#define UNSOUND_LOCATIONS                                                                          \
    "SELECT id, binary_id FROM _locations l WHERE NOT (SELECT coalesce(count(*) = max(f.id) % 256" \
    " + 1 AND NOT min(inlined) AND count(function_id) = count(n.id), 0) FROM _frames f"            \
    " LEFT JOIN _functions n ON n.id = function_id WHERE f.id BETWEEN l.id * 256 AND l.id * 256 "  \
    "+ 255)"

static uint64_t checksum_of(uint64_t bucket_id, struct thinning_row row)
{
    return hash_word(hash_word(hash_word(bucket_id) + row.series_id) + row.stack_id) * row.count;
}

const char *version_1_verify(struct db *old)
{
    uint64_t checksum = 0;
    SCOPED(block) block = {0};
    sqlite3_stmt *row = DB_QUERY(old, "SELECT bucket_id, entries FROM _blocks");
    for (; db_step(old, row); block.rows.count = 0) {
        if (!unpack_rows(db_blob(row, 1), &block))
            return "a block of samples is cut short";
        ARRAY_EACH (sample, block.rows)
            checksum += checksum_of(db_uint(row, 0), *sample);
    }
    row = DB_QUERY(old, "SELECT bucket_id, stack_id, series_id, count FROM _samples");
    while (db_step(old, row))
        checksum -=
            checksum_of(db_uint(row, 0),
                        (struct thinning_row){db_uint(row, 1), db_uint(row, 2), db_uint(row, 3)});
    if (checksum)
        return "the two copies of the samples differ";
    if (DB_RUN(old,
               "SELECT 1 FROM _samples WHERE stack_id NOT IN (SELECT id FROM _stacks) LIMIT 1"))
        return "samples refer to a stack that is missing";
    if (DB_RUN(old, "SELECT 1 FROM _stacks, json_each(iif(json_valid(locations)"
                    " AND locations GLOB '[[][0-9]*', locations, '[0]')) WHERE NOT EXISTS (SELECT 1"
                    " FROM _locations l CROSS JOIN _binaries b ON b.id = binary_id"
                    " WHERE l.id = value) LIMIT 1"))
        return "a stack refers to a frame that is missing";
    return db_step(old, DB_QUERY(old, UNSOUND_LOCATIONS)) ? "a frame or its name is missing" : NULL;
}

bool version_1_mend(sqlite3 *old, struct error *err)
{
    AUTO_FREE char *script = code_kind_expand_sql(
        "UPDATE _binaries SET name = '[lost]' WHERE state = '';"
        "DELETE FROM _locations WHERE id NOT BETWEEN 1 AND 1 << 38;"
        "DELETE FROM _stacks WHERE id NOT BETWEEN 1 AND 1 << 38 OR NOT json_valid(locations);"
        "CREATE TEMP TABLE unnamed AS " UNSOUND_LOCATIONS ";"
        "DELETE FROM _frames WHERE id >> 8 IN (SELECT id FROM unnamed);"
        /* The address of such code is only a hash of the name that is lost. */
        "DELETE FROM _locations WHERE id IN (SELECT u.id FROM unnamed u"
        " JOIN _binaries b ON b.id = binary_id WHERE kind IN {CODE_IS_NAMED});"
        "INSERT INTO unnamed SELECT id >> 8, binary_id FROM _frames"
        " WHERE file_id NOT NULL AND file_id NOT IN (SELECT id FROM _source_files);"
        "UPDATE _binaries SET named_location = min(named_location, first_id - 1),"
        " sent_location = min(sent_location, first_id - 1)"
        " FROM (SELECT binary_id, min(id) AS first_id FROM unnamed GROUP BY 1) WHERE id = "
        "binary_id;"
        "DROP TABLE unnamed");
    return sqlite3_exec(old, script, NULL, NULL, NULL) == SQLITE_OK || database_error(old, err);
}
