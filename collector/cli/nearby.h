/* Finds the companion files (debuglink, dwz and dwo files) that recorded binaries are missing, in
 * the places where build tools put them.
 *
 * The paths come from the binaries themselves, so the collector must never open them. `farstack`
 * may, because it runs as the user who chose to profile those binaries. It accepts only a file with
 * the expected id or CRC. */
#pragma once
#include "collector/cli/program.h"
#include "shared/base/map.h"

struct nearby {
    const char *root;       /* The root of the binaries' file system, or NULL for this host's. */
    struct arguments paths; /* The files that the latest search found. */
    struct map seen;        /* The companions that earlier searches have looked for. */
};

void nearby_deinit(struct nearby *nearby);
/* Looks for each missing companion that no earlier call has looked for, and replaces `paths` with
 * the files that it finds. */
bool nearby_search(struct nearby *nearby, const char *data_dir, struct error *err);
