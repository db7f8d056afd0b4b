#include "collector/store/repair/salvage.h"

#include "collector/store/sqlite/database.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_VERSION = 1000, /* A higher schema version in the header is damage. */
    PROGRESS_ROWS = 1 << 16,
};

/* A row of sqlite_schema. */
struct entry {
    char *type, *name, *sql;
    uint32_t root;
    bool is_users; /* The model has nothing of that name. */
};

struct salvage {
    struct raw_file *file;
    struct db db; /* The new database, with the model attached. */
    ARRAY(struct entry) schema;
    struct repair_report *report;
    int64_t rows;
};

/* Inserts the records of one b-tree into a table. */
struct inserter {
    struct salvage *salvage;
    const char *table;
    ARRAY(char *) columns; /* The column of each value of a record, or NULL for one to leave out. */
    char types[RAW_MAX_COLUMNS]; /* The first letter of each column's declared type, if known. */
    bool has_rowid, is_from_index;
    /* A record from before an ALTER TABLE has fewer values, so each count has a statement. */
    sqlite3_stmt *statements[RAW_MAX_COLUMNS + 1];
    int64_t rows;
};

static void clear_schema(struct salvage *salvage)
{
    ARRAY_EACH (entry, salvage->schema) {
        free(entry->type);
        free(entry->name);
        free(entry->sql);
    }
    ARRAY_FREE(salvage->schema);
}

static void salvage_deinit(struct salvage *salvage)
{
    clear_schema(salvage);
    MAP_EACH (entry, &salvage->db.statements)
        sqlite3_finalize(map_pointer(entry->value));
    map_deinit(&salvage->db.statements);
}

static void inserter_deinit(struct inserter *inserter)
{
    ARRAY_EACH (column, inserter->columns)
        free(*column);
    ARRAY_FREE(inserter->columns);
    for (size_t i = 0; i < COUNT_OF(inserter->statements); i++)
        sqlite3_finalize(inserter->statements[i]);
}

static void fail(struct db *db)
{
    if (!db->failed)
        database_error(db->handle, &db->error);
    db->failed = true;
}

static void execute(struct db *db, const char *sql)
{
    if (!db->failed && sqlite3_exec(db->handle, sql, NULL, NULL, NULL) != SQLITE_OK)
        fail(db);
}

static char *copy_value(const struct raw_value *value)
{
    return string_copy_n(value->bytes ?: "", value->size);
}

static bool add_entry(void *context, const struct raw_row *row)
{
    struct salvage *salvage = context;
    if (row->count != 5)
        return false;
    ARRAY_PUSH(salvage->schema,
               (struct entry){copy_value(&row->values[0]), copy_value(&row->values[1]),
                              copy_value(&row->values[4]), (uint32_t)row->values[3].integer});
    return true;
}

static const struct entry *find_entry(const struct salvage *salvage, const char *name)
{
    ARRAY_EACH (entry, salvage->schema)
        if (strcmp(entry->name, name) == 0)
            return entry;
    return NULL;
}

static void mark_users_entries(struct salvage *salvage)
{
    ARRAY_EACH (entry, salvage->schema)
        entry->is_users = !DB_RUN(&salvage->db, "SELECT 1 FROM model.sqlite_schema WHERE name = ?",
                                  DB_TEXT(entry->name));
}

/* Returns whether every table and index that was read has the root page that it has in the model,
 * and so whether the model's schema describes the file. What a user has added comes after those. */
static bool matches_model(struct salvage *salvage)
{
    ARRAY_EACH (entry, salvage->schema)
        if (entry->root && DB_RUN(&salvage->db,
                                  "SELECT 1 FROM model.sqlite_schema"
                                  " WHERE (name = ?) != (rootpage = ?)",
                                  DB_TEXT(entry->name), DB_INT(entry->root)))
            return false;
    return true;
}

/* Returns whether the file has all the model's tables and indexes. */
static bool has_all_names(struct salvage *salvage)
{
    bool has_all = true;
    sqlite3_stmt *row =
        DB_QUERY(&salvage->db, "SELECT name FROM model.sqlite_schema WHERE rootpage");
    while (db_step(&salvage->db, row))
        has_all &= find_entry(salvage, db_text(row, 0)) != NULL;
    return has_all;
}

/* The model's SQL replaces the file's even if that seems whole, because it may be garbled. */
static void adopt_model(struct salvage *salvage)
{
    struct db *db = &salvage->db;
    __typeof__(salvage->schema) schema = {0};
    sqlite3_stmt *row = DB_QUERY(db, "SELECT type, name, sql, rootpage FROM model.sqlite_schema");
    while (db_step(db, row))
        ARRAY_PUSH(schema,
                   (struct entry){string_copy(db_text(row, 0)), string_copy(db_text(row, 1)),
                                  string_copy(db_text(row, 2)), (uint32_t)db_int(row, 3)});
    ARRAY_EACH (entry, salvage->schema)
        if (entry->is_users)
            ARRAY_PUSH(schema, (struct entry){TAKE(entry->type), TAKE(entry->name),
                                              TAKE(entry->sql), entry->root, true});
    clear_schema(salvage);
    salvage->schema = schema;
}

static int attach_model(struct db *db, const char *path)
{
    sqlite3_exec(db->handle, "DETACH model", NULL, NULL, NULL);
    DB_RUN(db, "ATTACH ? AS model", DB_TEXT(path));
    /* The statement is not cached, because a PRAGMA is evaluated when it is prepared. */
    sqlite3_stmt *version = NULL;
    sqlite3_prepare_v2(db->handle, "PRAGMA model.user_version", -1, &version, NULL);
    int result = (int)db_finish(db, version);
    sqlite3_finalize(version);
    return result;
}

/* Reads the schema, attaches the model of its version, and returns that version, or 0. */
static int read_schema(struct salvage *salvage, const char *const *models, struct error *err)
{
    struct raw_walk walk = {true, add_entry, salvage};
    raw_file_walk(salvage->file, RAW_SCHEMA_PAGE, &walk);
    bool is_whole = !walk.bad_pages && !walk.bad_rows;
    int version = salvage->file->user_version;
    if (salvage->file->application_id != DATABASE_APPLICATION_ID || version < 1 ||
        version > MAX_VERSION)
        version = 0;
    if (version > attach_model(&salvage->db, models[0]))
        return error_set(err, ERROR_INPUT, "a newer release of farstack wrote it; use that one");

    for (; *models; models++) {
        int model_version = attach_model(&salvage->db, *models);
        if (version && version != model_version)
            continue;
        mark_users_entries(salvage);
        if (matches_model(salvage))
            adopt_model(salvage);
        else if (!is_whole || !has_all_names(salvage)) /* VACUUM moves the root pages. */
            continue;
        return model_version;
    }
    return error_set(err, ERROR_INPUT,
                     "its list of tables is lost, or is not farstack's; restore a backup");
}

/* Creates either the tables and indexes, or the rest. Keeping their order keeps their root pages,
 * so that the model also describes the new file. */
static void create_all(struct salvage *salvage, bool has_rows)
{
    struct db *db = &salvage->db;
    ARRAY_EACH (entry, salvage->schema) {
        if ((entry->root != 0) != has_rows)
            continue;
        /* SQLite creates its own tables, but that for statistics only when asked to. */
        if (strcmp(entry->name, "sqlite_stat1") == 0)
            execute(db, "ANALYZE main.sqlite_schema");
        else if (text_starts_with(entry->name, "sqlite_"))
            continue;
        else if (!entry->is_users)
            execute(db, entry->sql);
        else if (sqlite3_exec(db->handle, entry->sql, NULL, NULL, NULL) != SQLITE_OK)
            log_warning("leaving out %s, which is not farstack's own: %s", entry->name,
                        sqlite3_errmsg(db->handle));
    }
}

static void add_column(struct buffer *names, struct buffer *values, const char *name,
                       const char *value)
{
    buffer_printf(names, "%s\"%s\"", names->size ? ", " : "", name);
    buffer_printf(values, "%s%s", values->size ? ", " : "", value);
}

/* Parameter N is the record's Nth value, and the one after the last is the rowid. */
static sqlite3_stmt *prepare_insert(struct inserter *inserter, size_t count)
{
    struct db *db = &inserter->salvage->db;
    SCOPED_BUFFER names = {0};
    SCOPED_BUFFER values = {0};
    for (size_t i = 0; i < count + inserter->has_rowid; i++) {
        const char *name = i < count ? inserter->columns.items[i] : "rowid";
        AUTO_FREE char *parameter = string_format("?%zu", i + 1);
        if (name)
            add_column(&names, &values, name, parameter);
    }
    sqlite3_stmt *required = DB_QUERY(
        db,
        "SELECT name, CASE type WHEN 'TEXT' THEN '''''' WHEN 'BLOB' THEN 'x''''' ELSE '0' END"
        " FROM pragma_table_info(?, 'main')"
        " WHERE \"notnull\" AND dflt_value IS NULL AND NOT pk",
        DB_TEXT(inserter->table));
    while (db_step(db, required)) {
        AUTO_FREE char *quoted = string_format("\"%s\"", db_text(required, 0));
        if (inserter->is_from_index && !strstr(buffer_string(&names), quoted))
            add_column(&names, &values, db_text(required, 0), db_text(required, 1));
    }
    AUTO_FREE char *sql =
        string_format("INSERT OR IGNORE INTO main.\"%s\" (%s) VALUES (%s)", inserter->table,
                      buffer_string(&names), buffer_string(&values));
    sqlite3_stmt *statement = NULL;
    sqlite3_prepare_v2(db->handle, sql, -1, &statement, NULL);
    return statement;
}

static void bind_value(sqlite3_stmt *statement, int index, const struct raw_value *value)
{
    if (value->type == SQLITE_INTEGER)
        sqlite3_bind_int64(statement, index, value->integer);
    else if (value->type == SQLITE_FLOAT)
        sqlite3_bind_double(statement, index, value->real);
    else if (value->type == SQLITE_TEXT)
        sqlite3_bind_text(statement, index, value->bytes, (int)value->size, SQLITE_STATIC);
    else if (value->type == SQLITE_BLOB)
        sqlite3_bind_blob(statement, index, value->bytes, (int)value->size, SQLITE_STATIC);
    else
        sqlite3_bind_null(statement, index);
}

/* Tells the rows of a page that belongs to another table, or of noise, from real ones. */
static bool has_declared_types(const struct inserter *inserter, const struct raw_row *row)
{
    for (size_t i = 0; i < row->count; i++) {
        const struct raw_value *value = &row->values[i];
        static const char letters[] = {
            [SQLITE_INTEGER] = 'I', [SQLITE_FLOAT] = 'R', [SQLITE_TEXT] = 'T', [SQLITE_BLOB] = 'B'};
        char declared = inserter->types[i];
        if (value->type == SQLITE_NULL || !declared ||
            (declared == 'R' && value->type == SQLITE_INTEGER))
            continue;
        if (declared != letters[value->type] ||
            (declared == 'T' && memchr(value->bytes, 0, value->size)))
            return false;
    }
    return true;
}

static bool insert_row(void *context, const struct raw_row *row)
{
    struct inserter *inserter = context;
    struct db *db = &inserter->salvage->db;
    if (db->failed || row->count > inserter->columns.count || !has_declared_types(inserter, row))
        return false;
    sqlite3_stmt **insert = &inserter->statements[row->count];
    if (!*insert)
        *insert = prepare_insert(inserter, row->count);
    if (!*insert)
        return false;
    for (size_t i = 0; i < row->count; i++)
        bind_value(*insert, (int)i + 1, &row->values[i]);
    if (inserter->has_rowid)
        sqlite3_bind_int64(*insert, (int)row->count + 1, row->rowid);
    /* SQLITE_ERROR and SQLITE_MISMATCH come from the row's values, and others from the system. */
    int status = sqlite3_step(*insert);
    if (status != SQLITE_DONE && status != SQLITE_ERROR && status != SQLITE_MISMATCH)
        fail(db);
    sqlite3_reset(*insert);
    bool is_new = status == SQLITE_DONE && db_changed(db);
    inserter->rows += is_new;
    if (++inserter->salvage->rows % PROGRESS_ROWS == 0)
        log_progress("copying: %lld rows so far", (long long)inserter->salvage->rows);
    return is_new;
}

/* Copies the b-tree into the table. `columns` is a query that lists the names and types of the
 * values in its records. */
static struct table_damage copy_tree(struct inserter *inserter, uint32_t root,
                                     sqlite3_stmt *columns)
{
    while (db_step(&inserter->salvage->db, columns) && inserter->columns.count < RAW_MAX_COLUMNS) {
        /* SQLite lets a user store any value in any column. */
        if (!find_entry(inserter->salvage, inserter->table)->is_users)
            inserter->types[inserter->columns.count] = *db_text(columns, 1);
        ARRAY_PUSH(inserter->columns,
                   *db_text(columns, 0) ? string_copy(db_text(columns, 0)) : NULL);
    }
    struct raw_walk walk = {inserter->has_rowid, insert_row, inserter};
    raw_file_walk(inserter->salvage->file, root, &walk);
    return (struct table_damage){NULL, walk.bad_pages, walk.bad_rows, inserter->rows};
}

#define INDEX_COLUMNS                                                                       \
    "SELECT iif(i.cid = -1, 'rowid', i.name), t.type FROM pragma_index_xinfo(?1, 'main') i" \
    " LEFT JOIN pragma_table_xinfo(?2, 'main') t USING (cid) ORDER BY seqno"

static int64_t copy_from_indexes(struct salvage *salvage, const char *table)
{
    int64_t rows = 0;
    ARRAY_EACH (index, salvage->schema) {
        if (!DB_RUN(&salvage->db,
                    "SELECT \"unique\" FROM pragma_index_list(?, 'main') WHERE name = ?",
                    DB_TEXT(table), DB_TEXT(index->name)))
            continue;
        SCOPED(inserter) inserter = {salvage, table, .is_from_index = true};
        sqlite3_stmt *columns =
            DB_QUERY(&salvage->db, INDEX_COLUMNS, DB_TEXT(index->name), DB_TEXT(table));
        rows += copy_tree(&inserter, index->root, columns).saved_rows;
    }
    return rows;
}

static void copy_table(struct salvage *salvage, const struct entry *table)
{
    struct db *db = &salvage->db;
    struct db_value name = DB_TEXT(table->name);
    bool has_rowid = !DB_RUN(db, "SELECT wr FROM pragma_table_list(?) WHERE schema = 'main'", name);
    SCOPED(inserter) inserter = {salvage, table->name, .has_rowid = has_rowid};
    /* A record has a NULL in place of an INTEGER PRIMARY KEY. It has no value for a virtual column
     * (hidden = 2), and the value of a stored generated column (3) cannot be inserted. */
    sqlite3_stmt *columns =
        has_rowid
            ? DB_QUERY(db,
                       "SELECT iif(hidden OR pk AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1,"
                       "  'main') WHERE origin = 'pk'), NULL, name), type"
                       " FROM pragma_table_xinfo(?1, 'main') WHERE hidden != 2",
                       name)
            : DB_QUERY(db, INDEX_COLUMNS, name, name);
    struct table_damage damage = copy_tree(&inserter, table->root, columns);
    if (!damage.bad_pages && !damage.bad_rows)
        return;
    damage.name = string_copy(table->name);
    damage.saved_rows += copy_from_indexes(salvage, table->name);
    ARRAY_PUSH(salvage->report->tables, damage);
    if (damage.saved_rows == 0) {
        /* This fails harmlessly for a table that the model does not have. */
        AUTO_FREE char *sql = string_format("INSERT INTO main.\"%s\" SELECT * FROM model.\"%s\"",
                                            table->name, table->name);
        sqlite3_exec(db->handle, sql, NULL, NULL, NULL);
    }
}

bool salvage(struct raw_file *from, sqlite3 *to, const char *const *models,
             struct repair_report *report, struct error *err)
{
    SCOPED(salvage) salvage = {from, {to}, .report = report};
    struct db *db = &salvage.db;
    int version = read_schema(&salvage, models, err);
    if (!version && !db->failed)
        return false;
    AUTO_FREE char *settings = string_format(
        "PRAGMA page_size = %d; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA main.journal_mode = OFF;"
        "PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; PRAGMA user_version = %d;"
        "PRAGMA application_id = %d; BEGIN",
        DATABASE_PAGE_BYTES, version, DATABASE_APPLICATION_ID);
    execute(db, settings);
    create_all(&salvage, true);

    /* The counters of AUTOINCREMENT come first, so that the other tables' rows only raise them. */
    const struct entry *counters = find_entry(&salvage, "sqlite_sequence");
    if (counters)
        copy_table(&salvage, counters);
    ARRAY_EACH (table, salvage.schema)
        if (table != counters && table->root && strcmp(table->type, "table") == 0)
            copy_table(&salvage, table);
    log_progress_end();
    create_all(&salvage, false);
    if (!db_end(db, err))
        return false;
    sqlite3_exec(to, "DETACH model", NULL, NULL, NULL);
    return salvage.rows > 0 ||
           error_set(err, ERROR_INPUT, "nothing in it can be read; restore a backup");
}
