/* The directory of a spool. It holds one file for each batch, and is locked against other agents.
 * Every change to it is atomic. Use it from one thread at a time. */
#pragma once
#include "agent/encode/batch.h"

/* Identifies a batch's file. A batch is pinned once it has been sent to a collector's database, and
 * may then go to no other. The file's name consists of the position and that database's id, so
 * pinning is a rename, which works even on a full disk. */
struct spool_slot {
    uint64_t position; /* Later batches have higher positions. */
    bool is_pinned;
    struct wire_uuid store; /* The id of the database that the batch is pinned to. */
    size_t file_bytes;      /* Rounded up to whole disk blocks, or 0 if there is no file. */
};

struct spool;

/* A zeroed struct means that the spool has no directory. */
struct spool_dir {
    char *path;
    int fd; /* The open directory, on which we hold a flock. */
    bool has_reserve;
};

/* Creates the directory if necessary, and locks it. Fails with ERROR_BUSY if it is in use. Call
 * spool_dir_deinit even after a failure. */
bool spool_dir_init(struct spool_dir *dir, const char *path, struct error *err);
void spool_dir_deinit(struct spool_dir *dir);

/* Calls take for each batch that earlier runs left, oldest first. take owns the batch, which has no
 * body. Unusable files are logged. Returns the highest position in use. */
uint64_t spool_dir_load(struct spool_dir *dir, struct binaries *binaries,
                        void (*take)(struct spool *, struct batch *, struct spool_slot),
                        struct spool *spool);

/* Writes or replaces the batch's file, and syncs it. A batch that only counts lost samples may use
 * the disk space that is reserved for that. */
bool spool_dir_write(struct spool_dir *dir, struct spool_slot *slot, const struct batch *batch,
                     struct error *err);
/* Replaces the contents of body with the body in the slot's file. */
bool spool_dir_read_body(const struct spool_dir *dir, const struct spool_slot *slot,
                         struct buffer *body, struct error *err);

/* These two also succeed for a batch that has no file, even if the spool has no directory. */
bool spool_dir_pin(struct spool_dir *dir, struct spool_slot *slot, const struct wire_uuid *store,
                   struct error *err);
bool spool_dir_remove(struct spool_dir *dir, struct spool_slot *slot);

/* Returns the disk space that a file of this size is assumed to occupy. */
size_t spool_dir_footprint(size_t bytes);
