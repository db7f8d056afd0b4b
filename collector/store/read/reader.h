/* One read transaction. Failure sticks and ends every loop over rows, so callers need only look at
 * what reader_end returns. One thread at a time. */
#pragma once
#include <sqlite3.h>

#include "collector/table/table.h"

struct reader {
    sqlite3 *db;
    struct error *err;
    bool failed;
};

struct reader reader_begin(sqlite3 *db, struct error *err);
bool reader_end(struct reader *reader);
void reader_fail_damaged(struct reader *reader, const char *what);

void reader_finalize(sqlite3_stmt **rows);
#define AUTO_ROWS __attribute__((cleanup(reader_finalize))) sqlite3_stmt *

/* NULL after a failure, which the other functions accept. */
sqlite3_stmt *reader_prepare(struct reader *reader, const char *sql);
/* Starts the statement again with integer parameters. Those that it lacks are ignored. */
#define READER_BIND(rows, ...) \
    reader_bind(rows, (int64_t[]){__VA_ARGS__}, COUNT_OF(((int64_t[]){__VA_ARGS__})))
void reader_bind(sqlite3_stmt *rows, const int64_t *values, size_t count);
bool reader_next(struct reader *reader, sqlite3_stmt *rows);
/* The first column of the first row, or 0. The statement may use the parameter as ?1. */
int64_t reader_integer(struct reader *reader, const char *sql, int64_t parameter);

const char *reader_text(sqlite3_stmt *rows, int column); /* "" for NULL. */
/* Appends the current row. Blobs become hex. */
void reader_copy_row(sqlite3_stmt *rows, struct table *table);
