/* Finds the companions (debuglink, dwz, .dwo and .dwp files) that recorded binaries are missing, in
 * the places where build tools put them.
 *
 * The paths come from the binaries, so the collector must never open them. `farstack` may, because
 * it runs as the user who chose to profile those binaries. It accepts only a file with the expected
 * id or CRC. */
#pragma once
#include "collector/cli/session.h"
#include "shared/base/error.h"
#include "shared/base/map.h"

/* Set `root`, and leave the rest zeroed. */
struct nearby_files {
    const char *root;     /* The root of the binaries' file system, or NULL for this host's. */
    struct strings found; /* The paths that the latest search found. */

    struct inspector *inspector;
    /* Has the key of each path that was read, and of each path with each companion that it holds
     * and that no search has found there yet. */
    struct map contents;
    struct map found_paths;
    char *packages_of;       /* The binary for which `packages` was listed. */
    struct strings packages; /* The paths of the .dwp files near it. */
};

void nearby_files_deinit(struct nearby_files *nearby);

/* Sets nearby->found. A file that is offered once for a companion is never found for it again, so
 * repeated searches come to an end. */
bool nearby_files_search(struct nearby_files *nearby, const char *data_dir, struct error *err);
