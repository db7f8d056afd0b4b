/* Keeps readers from making SQLite's write-ahead log grow without bound. Only the writer thread
 * uses it, between transactions. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/warnings.h"

struct wal_guard {
    sqlite3 *handle;
    struct warnings *warnings;
    int lock_fd;
    int index_fd;         /* The -shm file, which is opened only to see who locks it. */
    int64_t budget_bytes; /* The part of --max-size that is set aside for the log. */
    int64_t stop_bytes;   /* At this size, the product's own SQL queries are stopped. */
    int64_t due_ms;       /* When to try again, or 0 if the log is small enough. */

    /* These describe the current effort to empty the log. */
    int64_t oversized_ms; /* When the log was found too large. */
    int64_t waiting_ms;   /* Since when new readers wait, or 0 if they do not. */
    int64_t patience_ms;  /* For how long they may be made to wait. */
    int64_t own_read_ms;  /* When one of the product's readers was last seen. */
    int copied_frames;    /* How far the checkpoint had come when the last wait was given up. */
};

/* Borrows all arguments. */
void wal_guard_init(struct wal_guard *guard, sqlite3 *handle, int lock_fd,
                    struct warnings *warnings);
/* Call it after closing the database, because closing any descriptor of the -shm file drops
 * SQLite's locks on it. Accepts a zeroed struct. */
void wal_guard_deinit(struct wal_guard *guard);
/* Scales the log down to a small --max-size. */
void wal_guard_limit(struct wal_guard *guard, uint64_t max_bytes);
/* Call it after writing, and when guard->due_ms has come. It never waits for a reader. */
void wal_guard_tend(struct wal_guard *guard);
/* Appends the name of another process that holds the write lock, if one does. */
void wal_guard_name_writer(struct wal_guard *guard, struct buffer *name);
