/* Measures the data directory, and returns the database's free pages to the file system. Only the
 * writer thread uses it. */
#pragma once
#include "collector/store/sqlite/db.h"

struct space {
    struct db *db;        /* Borrowed. */
    const char *data_dir; /* Borrowed. */
    int64_t max_bytes;    /* The value of --max-size, or 0 if there is no limit. */
    int64_t log_bytes;    /* The part of max_bytes that is reserved for the write-ahead log. */
    int64_t file_bytes, measure_at_ms;
    bool has_shrunk;
};

/* Also scales SQLite's write-ahead log to a small limit. Call it outside a transaction. */
void space_init(struct space *space, struct db *db, const char *data_dir, uint64_t max_bytes);

/* Returns how many bytes must be deleted to get within the limit, or 0. */
uint64_t space_excess(struct space *space);
/* Discards the cached size of the files. Call it after deleting some. */
void space_measure_again(struct space *space);
/* Returns a limited number of free pages to the file system, if there are many or the directory is
 * over its limit. Call it inside a transaction. Returns whether the database shrank. */
bool space_vacuum(struct space *space);
/* Checkpoints and truncates the write-ahead log if it is too large or a vacuum is waiting in it. It
 * gives up if a reader is in the way. Call it outside a transaction. */
void space_trim_log(struct space *space);
