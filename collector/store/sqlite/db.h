/* The wrapper around an SQLite connection, for both the writer and the readers. Use a db from one
 * thread at a time.
 *
 * The first failure is recorded in the db. After it, statements do nothing and return no rows, so a
 * transaction can be written without error checks and is checked once, when it ends.
 *
 * Each statement is prepared once and then cached under the address of its SQL text. The text must
 * therefore be static, and a query cannot be nested inside a loop over the same query. */
#pragma once
#include <sqlite3.h>

#include "shared/base/buffer.h"
#include "shared/base/cursor.h"
#include "shared/base/map.h"
#include "shared/base/memory.h"

struct db {
    sqlite3 *handle; /* Owned. */
    struct map statements;
    bool failed;
    /* The first failure. A write that fails because of its data gives ERROR_INPUT. */
    struct error error;
    bool is_for_reports; /* If set, an error message names the file, and gives a remedy only for
                            damage. */
};

/* The value of one parameter of a statement. */
struct db_value {
    int type; /* One of SQLite's five types, such as SQLITE_INTEGER, or DB_VISITOR_TYPE. */
    int size; /* The length of `bytes`, or -1 for a text that ends with a NUL. */
    union {
        int64_t integer;
        double real;
        const void *bytes; /* Borrowed until the statement ends. NULL binds an SQL NULL. */
    };
};

#define DB_NULL ((struct db_value){SQLITE_NULL})
#define DB_INT(value) ((struct db_value){SQLITE_INTEGER, .integer = (int64_t)(value)})
#define DB_REAL(value) ((struct db_value){SQLITE_FLOAT, .real = (value)})
#define DB_INT_OR_NULL(value) ((value) ? DB_INT(value) : DB_NULL)
#define DB_TEXT(text) ((struct db_value){SQLITE_TEXT, -1, .bytes = (text)})
#define DB_BLOB(data, size) ((struct db_value){SQLITE_BLOB, (int)(size), .bytes = (data)})

/* A query that calls visit_row(?, columns...) in its WHERE clause passes those columns to the
 * visitor that is bound there, and returns no rows. That takes half the time of stepping through
 * them. */
struct db_visitor {
    void (*visit)(void *context, sqlite3_value **columns);
    void *context;
};

#define DB_VISITOR_TYPE 0
#define DB_VISITOR(visitor) ((struct db_value){DB_VISITOR_TYPE, .bytes = (visitor)})

/* Defines visit_row in a new connection. */
void db_define_functions(sqlite3 *handle);

/* DB_QUERY(db, sql, parameters...) starts or restarts a statement, whose rows are then read with
 * db_step. It returns NULL after a failure, which the functions below accept. */
#define DB_QUERY(db, sql, ...)                                \
    db_query(db, sql, (const struct db_value[]){__VA_ARGS__}, \
             sizeof((const struct db_value[]){__VA_ARGS__}) / sizeof(struct db_value))
/* Runs a statement to its end. Returns the first column of its last row, or 0 if it has no rows. */
#define DB_RUN(db, ...) db_finish(db, DB_QUERY(db, __VA_ARGS__))
/* DB_FETCH(db, query, pointers...) runs a query of at most one row, and stores each column in an
 * int64_t. If there is no row, it stores nothing and returns false. */
#define DB_FETCH(db, query, ...) db_fetch(db, query, (int64_t *const[]){__VA_ARGS__, NULL})

sqlite3_stmt *db_query(struct db *db, const char *sql, const struct db_value *values, size_t count);
/* Prepares a statement whose text is not static. The caller binds and finalizes it. */
sqlite3_stmt *db_prepare_once(struct db *db, const char *sql);
/* Moves to the next row. Returns false at the end and after a failure. */
bool db_step(struct db *db, sqlite3_stmt *query);
int64_t db_finish(struct db *db, sqlite3_stmt *query);
bool db_fetch(struct db *db, sqlite3_stmt *query, int64_t *const *columns);
/* These return a column of the current row, which is valid until the next step. An SQL NULL reads
 * as 0 or empty, and so does every column of a NULL query. */
#define db_int(query, column) ((int64_t)sqlite3_column_int64(query, column))
#define db_uint(query, column) ((uint64_t)sqlite3_column_int64(query, column))
const char *db_text(sqlite3_stmt *query, int column);
struct cursor db_blob(sqlite3_stmt *query, int column);
int64_t db_inserted_id(const struct db *db);
bool db_changed(const struct db *db); /* Returns whether the last statement changed a row. */

/* Ends all queries and commits the transaction, or rolls it back and returns false if anything in
 * it failed. In both cases the db is then ready for the next transaction. */
bool db_end(struct db *db, struct error *err);
/* Records, as the failure, that the stored data contradicts itself. `what` says how. */
void db_fail_damaged(struct db *db, const char *what);
void db_deinit(struct db *db); /* Closes the connection. */

/* A bulk insert collects rows and writes many of them with one statement. That is faster than a
 * statement for each row, because SQLite opens the table again for every statement. */
enum {
    DB_BULK_ROWS = 128,
    DB_BULK_MAX_COLUMNS = 7,
};

struct db_bulk_sql {
    const char *before_rows, *after_rows; /* The SQL before and after the VALUES clause. */
    size_t columns;
};

struct db_bulk {
    const struct db_bulk_sql *sql; /* Must be static: statements are cached by its address. */
    size_t rows;
    struct db_value values[DB_BULK_ROWS * DB_BULK_MAX_COLUMNS];
    struct buffer texts; /* Holds the copies that db_bulk_text makes. */
};

/* Returns a value for the next row of the bulk insert, with its own copy of the text. */
struct db_value db_bulk_text(struct db *db, struct db_bulk *bulk, const struct buffer *text);
void db_bulk_add(struct db *db, struct db_bulk *bulk, const struct db_value *row);
void db_bulk_flush(struct db *db, struct db_bulk *bulk);
void db_bulk_deinit(struct db_bulk *bulk); /* Is needed only after db_bulk_text. */

/* Adds counts or weights. The sum saturates at the largest integer that SQLite can hold. */
static inline uint64_t db_saturating_add(uint64_t sum, uint64_t more)
{
    uint64_t result;
    return __builtin_add_overflow(sum, more, &result) || result > INT64_MAX ? INT64_MAX : result;
}

/* Adds two differences, which may be negative. The sum saturates in both directions. */
static inline int64_t db_signed_add(int64_t sum, int64_t more)
{
    int64_t result;
    if (__builtin_add_overflow(sum, more, &result))
        return more < 0 ? -INT64_MAX : INT64_MAX;
    return MAX(result, -INT64_MAX);
}

/* A saturating addition for the SET clause of an upsert. SQLite turns a sum that overflows into a
 * float, and the cast clamps that float to the largest integer. */
#define DB_ADD(column) column " = CAST(" column " + excluded." column " AS INTEGER)"
