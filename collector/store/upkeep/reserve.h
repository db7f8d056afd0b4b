/* Keeps some room on the disk, in the file DIR/reserve. Deleting rows writes to the write-ahead log
 * before it frees anything, so without that room a full disk could never be cleared. Only the
 * writer thread uses it, between transactions. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/warnings.h"

/* Set the first four fields, which are borrowed, and zero the rest. */
struct reserve {
    struct db *db;
    struct warnings *warnings;
    const char *data_dir;
    uint64_t max_bytes;    /* --max-size, or 0. */
    int64_t full_until_ms; /* The disk counts as full until then. */
};

/* Returns the part of --max-size that is set aside for the reserve. */
int64_t reserve_share_bytes(uint64_t max_bytes);

/* Takes the reserve or adjusts it to the database's size, and warns if the disk is full. */
void reserve_tend(struct reserve *reserve);
/* Records that a write has failed for lack of room. */
void reserve_note_full(struct reserve *reserve);
bool reserve_is_disk_full(const struct reserve *reserve);

/* Between these two calls the log has the room. Run one transaction that only deletes. */
void reserve_release(struct reserve *reserve);
void reserve_retake(struct reserve *reserve);

/* Deletes the file, for a collector that cannot even open its database. Returns whether it did. */
bool reserve_delete(const char *data_dir);
/* Keeps the reserve for the next start, unless the disk has ample room. */
void reserve_finish(struct reserve *reserve);
