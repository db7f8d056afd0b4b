/* The directory of a spool: one file for each batch, locked against other agents. Each change is
 * atomic. One thread at a time. */
#pragma once
#include "agent/encode/batch.h"

/* A batch's place. The pin is in the file's name, so that a full disk can still take it. */
struct spool_slot {
    uint64_t position; /* Later batches have higher ones. */
    bool is_pinned;
    struct wire_uuid store; /* That it is pinned to. */
    size_t file_bytes;      /* In whole blocks; 0 if there is no file. */
};

struct spool_dir;

/* Makes the directory if need be. Fails with ERROR_BUSY if another agent has it. */
struct spool_dir *spool_dir_create(const char *path, struct error *err);
void spool_dir_destroy(struct spool_dir *dir); /* Accepts NULL. */

/* Hands over what earlier runs left, oldest first and without bodies, and logs what it cannot.
 * Returns the highest position in use. */
uint64_t spool_dir_load(struct spool_dir *dir, struct binaries *binaries,
                        void (*take)(void *context, struct batch *batch, struct spool_slot slot),
                        void *context);

/* Writes or replaces the slot's file, durably. A tombstone may use space that is kept in reserve.
 */
bool spool_dir_write(struct spool_dir *dir, struct spool_slot *slot, const struct batch *batch,
                     struct error *err);
bool spool_dir_read_body(const struct spool_dir *dir, const struct spool_slot *slot,
                         struct buffer *body, struct error *err);

/* These two accept a slot without a file, and then a NULL dir. */
bool spool_dir_pin(struct spool_dir *dir, struct spool_slot *slot, const struct wire_uuid *store,
                   struct error *err);
bool spool_dir_remove(struct spool_dir *dir, struct spool_slot *slot);

/* What a file of that size is taken to occupy. */
size_t spool_dir_footprint(size_t bytes);
