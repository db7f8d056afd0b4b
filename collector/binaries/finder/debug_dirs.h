/* Searches the debug directories for a binary's missing files, and copies them into the catalog.
 * Only one thread may use a struct debug_dirs at a time. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/finder.h"

/* Borrows its arguments. /usr/lib/debug is searched as well as the directories in `sources`. */
struct debug_dirs *debug_dirs_create(const struct finder_sources *sources, struct catalog *catalog,
                                     struct intake *intake, const atomic_bool *stop);
void debug_dirs_destroy(struct debug_dirs *dirs);

/* Indexes the files that are new or have changed. Returns early if another thread sets *stop. */
void debug_dirs_rescan(struct debug_dirs *dirs);
/* Has the catalog search for the binaries of the files that scans have found since the last call.
 * Binaries that have not been sampled for long have no search that would notice those files. */
void debug_dirs_search_new(struct debug_dirs *dirs);

/* Searches for a binary's files. Returns true if one is still missing, and `failure` says why. */
bool debug_dirs_search(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure);
