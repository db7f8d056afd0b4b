#include "collector/store/read/reader.h"

#include "collector/store/database.h"
#include "shared/base/text.h"

static void fail(struct reader *reader)
{
    if (!reader->failed)
        error_set(reader->err, ERROR_SYSTEM, "reading %s: %s",
                  sqlite3_db_filename(reader->db, "main"), sqlite3_errmsg(reader->db));
    reader->failed = true;
}

void reader_fail_damaged(struct reader *reader, const char *what)
{
    if (!reader->failed)
        error_set(reader->err, ERROR_INPUT, "%s is damaged (%s); restore it from a backup",
                  sqlite3_db_filename(reader->db, "main"), what);
    reader->failed = true;
}

struct reader reader_begin(sqlite3 *db, struct error *err)
{
    struct reader reader = {db, err};
    if (sqlite3_exec(db, "BEGIN", NULL, NULL, NULL) != SQLITE_OK)
        fail(&reader);
    return reader;
}

bool reader_end(struct reader *reader)
{
    sqlite3_exec(reader->db, "ROLLBACK", NULL, NULL, NULL);
    return !reader->failed;
}

void reader_finalize(sqlite3_stmt **rows)
{
    sqlite3_finalize(*rows);
}

sqlite3_stmt *reader_prepare(struct reader *reader, const char *sql)
{
    sqlite3_stmt *rows = NULL;
    if (!reader->failed && sqlite3_prepare_v2(reader->db, sql, -1, &rows, NULL) != SQLITE_OK)
        fail(reader);
    return rows;
}

void reader_bind(sqlite3_stmt *rows, const int64_t *values, size_t count)
{
    sqlite3_reset(rows);
    for (size_t i = 0; i < count && (int)i < sqlite3_bind_parameter_count(rows); i++)
        sqlite3_bind_int64(rows, (int)i + 1, values[i]);
}

bool reader_next(struct reader *reader, sqlite3_stmt *rows)
{
    if (reader->failed)
        return false;
    int status = sqlite3_step(rows);
    if (status != SQLITE_ROW && status != SQLITE_DONE)
        fail(reader);
    return status == SQLITE_ROW;
}

int64_t reader_integer(struct reader *reader, const char *sql, int64_t parameter)
{
    AUTO_ROWS rows = reader_prepare(reader, sql);
    READER_BIND(rows, parameter);
    return reader_next(reader, rows) ? sqlite3_column_int64(rows, 0) : 0;
}

const char *reader_text(sqlite3_stmt *rows, int column)
{
    const unsigned char *text = sqlite3_column_text(rows, column);
    return text ? (const char *)text : "";
}

static void copy_blob(sqlite3_stmt *rows, int column, struct table *table)
{
    const uint8_t *bytes = sqlite3_column_blob(rows, column);
    size_t size = (size_t)sqlite3_column_bytes(rows, column);
    AUTO_FREE char *hex = NEW_ARRAY(char, 2 * size + 1);
    text_to_hex(bytes, size, hex);
    table_add_text(table, hex);
}

void reader_copy_row(sqlite3_stmt *rows, struct table *table)
{
    for (int column = 0; column < sqlite3_column_count(rows); column++) {
        switch (sqlite3_column_type(rows, column)) {
        case SQLITE_INTEGER:
            table_add_integer(table, sqlite3_column_int64(rows, column));
            break;
        case SQLITE_FLOAT:
            table_add_real(table, sqlite3_column_double(rows, column));
            break;
        case SQLITE_TEXT: {
            const char *text = reader_text(rows, column);
            table_add_text_n(table, text, (size_t)sqlite3_column_bytes(rows, column));
            break;
        }
        case SQLITE_BLOB:
            copy_blob(rows, column, table);
            break;
        default:
            table_add_null(table);
        }
    }
}
