/* Reads a database of schema version 1, which release 0.1.0 wrote. */
#pragma once
#include "collector/store/sqlite/db.h"

extern const char *const schema_version_1[]; /* Its first text is schema/version-1.sql. */

/* Does for this version what store_verify does for the present one, so that `farstack check` finds
 * whatever would fail the migration. */
const char *version_1_verify(struct db *old);
/* Deletes the rows of a salvaged database that cannot be copied, and has their frames named again.
 */
bool version_1_mend(sqlite3 *old, struct error *err);
/* Copies all of it into an empty database of the present version. Every id stays the same. With
 * is_damaged, it skips what is malformed and does not fill the summary. */
bool version_1_copy(struct db *old, struct db *new, bool is_damaged, struct error *err);
