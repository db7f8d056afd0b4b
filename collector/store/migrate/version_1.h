/* Reads a database of schema version 1, which release 0.1.0 wrote. */
#pragma once
#include "collector/store/sqlite/db.h"

/* Copies all of it into an empty database of the present version. Every id stays the same. With
 * is_damaged, it skips what is malformed and does not fill the summary. */
bool version_1_copy(struct db *old, struct db *new, bool is_damaged, struct error *err);
