/* Measures the data directory, and gives the database's free pages back to the file system. It
 * belongs to the writer's thread. */
#pragma once
#include "collector/store/sqlite/db.h"

struct space {
    struct db *db;        /* Borrowed. */
    const char *data_dir; /* Borrowed. */
    int64_t max_bytes;    /* 0 without a limit. */
    int64_t log_bytes;    /* The part of it that is set aside for the write-ahead log. */
    int64_t file_bytes, measure_at_ms;
    bool has_shrunk;
};

/* Call outside a transaction. */
void space_init(struct space *space, struct db *db, const char *data_dir, uint64_t max_bytes);

/* How many bytes must be deleted to stay within the limit, or 0. */
uint64_t space_excess(struct space *space);
/* Call after deleting files. */
void space_measure_again(struct space *space);
/* Returns a bounded number of free pages, if that is worth it. Call inside a transaction. */
bool space_vacuum(struct space *space);
/* Lets the files shrink, unless a reader is in the way. Call outside a transaction. */
void space_trim_log(struct space *space);
