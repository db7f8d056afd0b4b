/* Opens the database file, for the one writer and for any number of readers in any process.
 * A connection serves one thread at a time; close it with sqlite3_close. */
#pragma once
#include <sqlite3.h>
#include <stdint.h>

#include "shared/error.h"

enum {
    DATABASE_PAGE_BYTES = 4096
};

/* Work that the collector has accepted and not finished. */
struct database_pending {
    int64_t parked_batches;
    int64_t pending_binaries;
    int64_t unnamed_binaries; /* They have a file, and locations that wait for their names. */
    int64_t sought_binaries;  /* Some source of files has yet to be tried for them. */
    /* These are 0 unless the collector forwards to ClickHouse. */
    int64_t unsent_parts;  /* Batches' coverage of a bucket, and binaries with new names. */
    int64_t failing_sends; /* 1 if the last try failed. */
    int64_t dropped_unsent_samples; /* Ever; this is no work. */
    bool has_collector;             /* To do it. Only sources set this. */
};

/* Read-only. Works beside a running collector, without one, and without write access. */
sqlite3 *database_open_reader(const char *data_dir, struct error *err);
/* Creates or migrates the database. The caller holds the directory's lock. */
sqlite3 *database_open_writer(const char *data_dir, struct error *err);

/* Empties the write-ahead log into the database, unless that means waiting for a reader. */
bool database_truncate_log(sqlite3 *db);

/* Whether a collector holds the directory's lock. True if the lock may not be looked at. */
bool database_has_collector(const char *data_dir);
bool database_pending(sqlite3 *db, struct database_pending *pending, struct error *err);

/* Describes the connection's last failure, with a remedy where there is one. Returns false. */
bool database_error(sqlite3 *db, struct error *err);
