/* Copies what a binary lacks from the debug directories into the store. One thread at a time. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/intake.h"

struct debug_dirs;

/* Borrows all it is given. The system's directory is searched too. */
struct debug_dirs *debug_dirs_create(const char *const *paths, size_t count,
                                     struct catalog *catalog, struct intake *intake);
void debug_dirs_destroy(struct debug_dirs *dirs); /* Accepts NULL. */

/* Ends early once *stop is set. */
void debug_dirs_rescan(struct debug_dirs *dirs, const atomic_bool *stop);

/* Fills failure with why anything that the binary still lacks afterwards was not found. Returns
 * whether a later search could find something. */
bool debug_dirs_search(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure);
