#include "collector/store/sqlite/db.h"

#include <assert.h>
#include <errno.h>

#include "collector/store/sqlite/database.h"

static void fail(struct db *db)
{
    if (db->failed)
        return;
    db->failed = true;
    database_error(db->handle, &db->error);
    if (!db->is_for_reports)
        return;
    int errno_value = db->error.errno_value;
    error_set(&db->error, ERROR_SYSTEM, "reading %s: %s%s", sqlite3_db_filename(db->handle, "main"),
              sqlite3_errmsg(db->handle),
              errno_value == EUCLEAN ? "; " DATABASE_REPAIR_ADVICE : "");
    db->error.errno_value = errno_value;
}

void db_fail_damaged(struct db *db, const char *what)
{
    if (db->failed)
        return;
    error_set(&db->error, ERROR_INPUT, "%s is damaged (%s); " DATABASE_REPAIR_ADVICE,
              sqlite3_db_filename(db->handle, "main"), what);
    db->error.errno_value = EUCLEAN;
    db->failed = true;
}

static sqlite3_stmt *prepare(struct db *db, struct map_key key, const char *sql)
{
    sqlite3_stmt *statement = NULL;
    if (sqlite3_prepare_v3(db->handle, sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, NULL))
        fail(db);
    else
        map_put_pointer(&db->statements, key, statement);
    return statement;
}

sqlite3_stmt *db_prepare_once(struct db *db, const char *sql)
{
    sqlite3_stmt *statement = NULL;
    if (!db->failed && sqlite3_prepare_v2(db->handle, sql, -1, &statement, NULL) != SQLITE_OK)
        fail(db);
    return statement;
}

static const char visitor_type[] = "db_visitor";

/* In a user's SQL the first argument is never a visitor, so nothing happens. */
static void visit_row(sqlite3_context *call, int count, sqlite3_value **arguments)
{
    (void)call;
    const struct db_visitor *visitor =
        count ? sqlite3_value_pointer(arguments[0], visitor_type) : NULL;
    if (visitor)
        visitor->visit(visitor->context, arguments + 1);
}

void db_define_functions(sqlite3 *handle)
{
    sqlite3_create_function(handle, "visit_row", -1, SQLITE_UTF8, NULL, visit_row, NULL, NULL);
}

static int bind_value(sqlite3_stmt *statement, int index, const struct db_value *value)
{
    switch (value->type) {
    case SQLITE_INTEGER:
        return sqlite3_bind_int64(statement, index, value->integer);
    case DB_VISITOR_TYPE:
        return sqlite3_bind_pointer(statement, index, (void *)value->bytes, visitor_type, NULL);
    case SQLITE_FLOAT:
        return sqlite3_bind_double(statement, index, value->real);
    case SQLITE_TEXT:
        return sqlite3_bind_text(statement, index, value->bytes, value->size, SQLITE_STATIC);
    case SQLITE_BLOB:
        return sqlite3_bind_blob(statement, index, value->bytes, value->size, SQLITE_STATIC);
    default:
        return sqlite3_bind_null(statement, index);
    }
}

static sqlite3_stmt *bind_values(struct db *db, sqlite3_stmt *statement,
                                 const struct db_value *values, size_t count)
{
    if (db->failed)
        return NULL;
    assert((size_t)sqlite3_bind_parameter_count(statement) == count);
    for (size_t i = 0; i < count; i++)
        if (bind_value(statement, (int)i + 1, &values[i]) != SQLITE_OK)
            fail(db);
    return statement;
}

sqlite3_stmt *db_query(struct db *db, const char *sql, const struct db_value *values, size_t count)
{
    struct map_key key = MAP_KEY((uintptr_t)sql, 0);
    sqlite3_stmt *statement = map_get_pointer(&db->statements, key);
    if (!statement && !db->failed)
        statement = prepare(db, key, sql);
    else if (sqlite3_stmt_busy(statement))
        sqlite3_reset(statement); /* Its last user may have stopped before the last row. */
    return bind_values(db, statement, values, count);
}

bool db_step(struct db *db, sqlite3_stmt *query)
{
    int status = db->failed ? SQLITE_DONE : sqlite3_step(query);
    if (status == SQLITE_ROW)
        return true;
    if (status != SQLITE_DONE)
        fail(db);
    sqlite3_reset(query);
    return false;
}

int64_t db_finish(struct db *db, sqlite3_stmt *query)
{
    int64_t value = 0;
    while (db_step(db, query))
        value = db_int(query, 0);
    return value;
}

bool db_fetch(struct db *db, sqlite3_stmt *query, int64_t *const *columns)
{
    bool found = false;
    for (; db_step(db, query); found = true)
        for (int i = 0; columns[i]; i++)
            *columns[i] = db_int(query, i);
    return found;
}

const char *db_text(sqlite3_stmt *query, int column)
{
    return (const char *)sqlite3_column_text(query, column) ?: "";
}

struct cursor db_blob(sqlite3_stmt *query, int column)
{
    const void *bytes = sqlite3_column_blob(query, column); /* This must precede column_bytes. */
    return cursor_over(bytes, (size_t)sqlite3_column_bytes(query, column));
}

int64_t db_inserted_id(const struct db *db)
{
    return db->failed ? 0 : sqlite3_last_insert_rowid(db->handle);
}

bool db_changed(const struct db *db)
{
    return !db->failed && sqlite3_changes(db->handle) > 0;
}

bool db_end(struct db *db, struct error *err)
{
    /* An unfinished query would hold on to its snapshot, which blocks checkpoints. */
    MAP_EACH (entry, &db->statements)
        sqlite3_reset(map_pointer(entry->value));
    DB_RUN(db, "COMMIT");
    if (!db->failed)
        return true;
    *err = db->error;
    db->failed = false;
    /* After some errors SQLite has already rolled the transaction back. */
    if (!sqlite3_get_autocommit(db->handle))
        sqlite3_exec(db->handle, "ROLLBACK", NULL, NULL, NULL);
    return false;
}

void db_deinit(struct db *db)
{
    MAP_EACH (entry, &db->statements)
        sqlite3_finalize(map_pointer(entry->value));
    map_deinit(&db->statements);
    sqlite3_close(db->handle);
    db->handle = NULL;
}

static sqlite3_stmt *bulk_statement(struct db *db, const struct db_bulk_sql *sql, size_t rows)
{
    struct map_key key = MAP_KEY((uintptr_t)sql, rows);
    sqlite3_stmt *statement = map_get_pointer(&db->statements, key);
    if (statement || db->failed)
        return statement;

    SCOPED_BUFFER text = {0};
    buffer_printf(&text, "%s VALUES (?", sql->before_rows);
    for (size_t i = 1; i < rows * sql->columns; i++)
        buffer_append_string(&text, i % sql->columns == 0 ? "), (?" : ", ?");
    buffer_printf(&text, ") %s", sql->after_rows);
    return prepare(db, key, buffer_string(&text));
}

struct db_value db_bulk_text(struct db *db, struct db_bulk *bulk, const struct buffer *text)
{
    /* Earlier rows point into bulk->texts, so they are flushed before it can be reallocated. */
    struct buffer *texts = &bulk->texts;
    if (texts->capacity - texts->size < text->size)
        db_bulk_flush(db, bulk);
    if (bulk->rows == 0) {
        texts->size = 0;
        buffer_reserve(texts, MAX(text->size, 64 * KIB));
    }
    const uint8_t *copy = texts->data + texts->size;
    buffer_append(texts, text->data, text->size);
    return (struct db_value){SQLITE_TEXT, (int)text->size, .bytes = copy};
}

void db_bulk_deinit(struct db_bulk *bulk)
{
    buffer_deinit(&bulk->texts);
}

void db_bulk_add(struct db *db, struct db_bulk *bulk, const struct db_value *row)
{
    size_t columns = bulk->sql->columns;
    memcpy(&bulk->values[bulk->rows * columns], row, columns * sizeof(*row));
    if (++bulk->rows == DB_BULK_ROWS)
        db_bulk_flush(db, bulk);
}

void db_bulk_flush(struct db *db, struct db_bulk *bulk)
{
    /* Rows are inserted in chunks of a power of two, so that few statements are ever prepared. */
    const struct db_value *next = bulk->values;
    for (size_t rows = DB_BULK_ROWS; rows > 0; rows /= 2) {
        if (!(bulk->rows & rows))
            continue;
        size_t count = rows * bulk->sql->columns;
        db_finish(db, bind_values(db, bulk_statement(db, bulk->sql, rows), next, count));
        next += count;
    }
    bulk->rows = 0;
}
