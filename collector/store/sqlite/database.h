/* Opens the SQLite database, for the one writer and for any number of readers in any process. Only
 * the store's own subfolders use this header. A connection serves one thread at a time. */
#pragma once
#include <sqlite3.h>
#include <stdint.h>

#include "collector/profile/status.h"
#include "collector/store/directory.h"
#include "shared/base/error.h"

/* The names of the files in the data directory. */
#define DATABASE_FILE "farstack.db"
#define DATABASE_LOCK_FILE "lock"

enum {
    DATABASE_PAGE_BYTES = 4096
};

struct db;

/* Opens a read-only connection. It works with or without a running collector, and needs no write
 * access to the directory. */
sqlite3 *database_open_reader(const char *data_dir, struct error *err);
/* Opens the database for writing, and creates or migrates it. The caller must hold the directory's
 * lock. */
sqlite3 *database_open_writer(const char *data_dir, struct error *err);

/* Checkpoints the write-ahead log and truncates it. Returns false, without waiting, if a reader is
 * in the way. */
bool database_truncate_log(sqlite3 *handle);

/* Counts all pending work. It does not set has_collector. */
bool database_pending(sqlite3 *handle, struct pending_work *pending, struct error *err);
/* Sets only the three counts about forwarding. It scans no table, so the writer can afford it at
 * every commit. */
void database_count_unsent(struct db *db, struct pending_work *pending);

/* Describes the connection's last failure, with a remedy if there is one. Returns false. */
bool database_error(sqlite3 *handle, struct error *err);
