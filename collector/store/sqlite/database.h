/* Opens the SQLite database, for the one writer and for any number of readers in any process. Only
 * the store's own subfolders use this header. A connection serves one thread at a time. */
#pragma once
#include "collector/profile/status.h"
#include "collector/store/sqlite/db.h"

/* The names of the files in the data directory. */
#define DATABASE_FILE "farstack.db"
#define DATABASE_MIGRATION_SUFFIX ".migrating"
#define DATABASE_LOCK_FILE "lock"
#define DATABASE_VERSION 2 /* Of the schema in schema/tables.sql and schema/views.sql. */
#define DATABASE_PAGE_BYTES 4096
#define DATABASE_BUSY_TIMEOUT_MS 5000      /* How long a connection waits for another's lock. */
#define DATABASE_APPLICATION_ID 0x46535441 /* "FSTA" in ASCII. */
#define DATABASE_REPAIR_ADVICE "run `farstack check --repair` or restore a backup"

/* Opens a read-only connection, which needs neither a running collector nor write access. */
sqlite3 *database_open_reader(const char *data_dir, struct error *err);
/* These do the same for a directory and for a file, even if the schema is an earlier one. */
sqlite3 *database_open_any_release(const char *data_dir, struct error *err);
sqlite3 *database_open_any_version(const char *path, struct error *err);
/* Opens the database, and creates it if there is none. It may still need migrate_database. The
 * caller must hold the directory's lock. */
sqlite3 *database_open_writer(const char *data_dir, struct error *err);
/* Creates an empty database that is fast to fill, but does not survive a crash or a failure. */
sqlite3 *database_create_scratch(const char *path, struct error *err);
int database_version(sqlite3 *handle);
int64_t database_file_bytes(const char *path); /* Returns 0 if there is no such file. */
/* Fails unless the file system of `path` has room to rebuild a database of that size. */
bool database_check_room(const char *path, int64_t bytes, struct error *err);
#define database_log_path(handle) sqlite3_filename_wal(sqlite3_db_filename(handle, "main"))

/* Checkpoints and truncates the write-ahead log. Fails at once if a reader is in the way, and
 * then sets *copied_frames, unless that is NULL, to how much of the log is in the database file. */
bool database_truncate_log(sqlite3 *handle, int *copied_frames);

/* Counts the batches, binaries and rows that await work. It does not set has_collector. */
void database_count_pending(struct db *db, struct pending_work *pending);
/* Sets only unsent_parts, failing_sends and dropped_unsent_samples. It scans no table, so every
 * commit can afford it. */
void database_count_unsent(struct db *db, struct pending_work *pending);

/* Describes the connection's last failure, with a remedy if there is one. Returns false.
 * The error's errno_value is ENOSPC for a full disk, EUCLEAN for a damaged database, and EILSEQ
 * for a file without SQLite's header. */
bool database_error(sqlite3 *handle, struct error *err);
bool database_is_damage(const struct error *err); /* Tests for those last two. */
