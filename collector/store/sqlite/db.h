/* Runs SQL on one connection, preparing each statement once. One thread at a time.
 *
 * Failure sticks: later statements do nothing and yield zeroes, so a transaction is written as
 * straight code and checked once. Statements are cached by the address of their text, which must
 * therefore be static. */
#pragma once
#include <sqlite3.h>

#include "shared/base/map.h"
#include "shared/base/memory.h"

struct db {
    sqlite3 *handle; /* Owned. */
    struct map statements;
    bool failed;
    struct error error; /* ERROR_INPUT if a statement's data was at fault, and not the system. */
};

struct db_value {
    int type; /* SQLITE_INTEGER, SQLITE_TEXT, SQLITE_BLOB or SQLITE_NULL. */
    int size; /* Of bytes; -1 for a NUL-terminated text. */
    union {
        int64_t integer;
        const void *bytes; /* Borrowed until the statement has finished. NULL binds NULL. */
    };
};

#define DB_NULL ((struct db_value){SQLITE_NULL})
#define DB_INT(value) ((struct db_value){SQLITE_INTEGER, .integer = (int64_t)(value)})
#define DB_TEXT(text) ((struct db_value){SQLITE_TEXT, -1, .bytes = (text)})
#define DB_BLOB(data, size) ((struct db_value){SQLITE_BLOB, (int)(size), .bytes = (data)})

/* These take a db, the SQL and its parameters. A query is stepped until db_step returns false. */
#define DB_QUERY(db, sql, ...)                                \
    db_query(db, sql, (const struct db_value[]){__VA_ARGS__}, \
             sizeof((const struct db_value[]){__VA_ARGS__}) / sizeof(struct db_value))
/* Runs the statement to its end, and gives the first column of its last row, or 0. */
#define DB_RUN(db, ...) db_finish(db, DB_QUERY(db, __VA_ARGS__))

sqlite3_stmt *db_query(struct db *db, const char *sql, const struct db_value *values, size_t count);
bool db_step(struct db *db, sqlite3_stmt *query);
int64_t db_finish(struct db *db, sqlite3_stmt *query);
const char *db_text(sqlite3_stmt *query, int column); /* "" for NULL. */
int64_t db_inserted_id(const struct db *db);
bool db_changed(const struct db *db); /* Whether the last statement wrote a row. */

/* Commits, or after a failure rolls back. Either way the db is then ready for use again. */
bool db_end(struct db *db, struct error *err);
void db_deinit(struct db *db);

/* Inserts many rows with one statement, which saves opening the table for each. */
enum {
    DB_BULK_ROWS = 128,
    DB_BULK_MAX_COLUMNS = 7,
};

struct db_bulk_sql {
    const char *before_rows, *after_rows;
    size_t columns;
};

struct db_bulk {
    const struct db_bulk_sql *sql; /* Static. */
    size_t rows;
    struct db_value values[DB_BULK_ROWS * DB_BULK_MAX_COLUMNS];
};

void db_bulk_add(struct db *db, struct db_bulk *bulk, const struct db_value *row);
void db_bulk_flush(struct db *db, struct db_bulk *bulk);

/* Counts and weights stop at the largest integer that SQLite holds. */
static inline uint64_t db_saturating_add(uint64_t sum, uint64_t more)
{
    uint64_t result;
    return __builtin_add_overflow(sum, more, &result) || result > INT64_MAX ? INT64_MAX : result;
}

/* The same in an upsert: a sum that overflows becomes a float, which the cast clamps. */
#define DB_ADD(column) column " = CAST(" column " + excluded." column " AS INTEGER)"
