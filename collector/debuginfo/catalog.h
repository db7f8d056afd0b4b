/* Knows every binary, which files serve it, and whether its code is still expected.
 *
 * It is the one place where these change; the store's copy follows. Safe from any thread. */
#pragma once
#include "collector/store/store.h"
#include "collector/unwind/rule_cache.h"

struct catalog;

/* Loads what the store knows, and removes from files_dir whatever that does not name. */
struct catalog *catalog_create(struct store *store, const char *files_dir, struct error *err);
/* After the store is destroyed, since its jobs refer to the catalog. Accepts NULL. */
void catalog_destroy(struct catalog *catalog);

/* Notes that a batch refers to the binary and tells what is known of it. One that the agent can
 * upload, and that the catalog lacks, becomes pending until it is added or given up. */
void catalog_announce(struct catalog *catalog, const struct unwound_binary *binary, bool available,
                      struct cache_binary *known);

bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id);
void catalog_give_up(struct catalog *catalog, const struct binary_id *id, const char *reason);

/* Moves the file at path into the store, in each role where it beats what is there, or deletes it.
 * Returns once that is on disk. */
bool catalog_add_file(struct catalog *catalog, const struct binary_id *id, const char *path,
                      const struct binary_file *file, struct error *err);

/* Call every few seconds: saves again what could not be saved, and deletes replaced files. */
void catalog_maintain(struct catalog *catalog);
