/* Warns while the database cannot be written for a reason other than a full disk or damage, and
 * finds out when it can be again, even if no batch arrives to show that. Only the writer thread
 * uses it, between transactions. */
#pragma once
#include "collector/store/upkeep/wal_guard.h"

/* Set the first three fields, which are borrowed, and zero the rest. */
struct write_guard {
    struct db *db;
    struct warnings *warnings;
    struct wal_guard *wal;
    int64_t due_ms;
    int64_t locked_ms;               /* Since when another program has held the write lock, or 0. */
    int64_t failed_ms;               /* When a write last failed. */
    uint64_t log_inode, index_inode; /* Of the -wal and -shm files that SQLite has open, or 0. */
};

void write_guard_note_failure(struct write_guard *guard, const struct error *err);
void write_guard_note_commit(struct write_guard *guard);
/* Call it at least once a second. */
void write_guard_tend(struct write_guard *guard);
