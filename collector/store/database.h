/* Opens the database file, for the one writer and for any number of readers in any process.
 * A connection serves one thread at a time; close it with sqlite3_close. */
#pragma once
#include <sqlite3.h>
#include <stdint.h>

#include "collector/profile/status.h"
#include "shared/base/error.h"

enum {
    DATABASE_PAGE_BYTES = 4096
};

/* Read-only. Works beside a running collector, without one, and without write access. */
sqlite3 *database_open_reader(const char *data_dir, struct error *err);
/* Creates or migrates the database. The caller holds the directory's lock. */
sqlite3 *database_open_writer(const char *data_dir, struct error *err);

/* Empties the write-ahead log into the database, unless that means waiting for a reader. */
bool database_truncate_log(sqlite3 *db);

/* Whether a collector holds the directory's lock. True if the lock may not be looked at. */
bool database_has_collector(const char *data_dir);
bool database_pending(sqlite3 *db, struct pending_work *pending, struct error *err);

/* Describes the connection's last failure, with a remedy where there is one. Returns false. */
bool database_error(sqlite3 *db, struct error *err);
