/* Searches the debug directories for a binary's missing files, and copies them to the intake. Only
 * one thread may use it at a time. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/intake.h"

struct debug_dirs;

/* Borrows its arguments. /usr/lib/debug is searched as well as the given paths. */
struct debug_dirs *debug_dirs_create(const char *const *paths, size_t count,
                                     struct catalog *catalog, struct intake *intake);
void debug_dirs_destroy(struct debug_dirs *dirs); /* Accepts NULL. */

/* Updates the index of the directories' files. Returns early if another thread sets *stop. */
void debug_dirs_rescan(struct debug_dirs *dirs, const atomic_bool *stop);

/* Returns whether a later search could still find something. If so, `failure` says why this one did
 * not. */
bool debug_dirs_search(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure);
