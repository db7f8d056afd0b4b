/* Copies all that can be read from a damaged database into a new one. It knows no table by name. */
#pragma once
#include "collector/store/repair.h"
#include "collector/store/repair/raw_file.h"
#include "collector/store/sqlite/db.h"

/* `to` is an empty database. `models` lists new databases of this release and of the earlier ones,
 * newest first, and ends with NULL. The model of the file's release stands in for a damaged schema,
 * and supplies the initial rows of a table that has lost all of its own.
 *
 * A row that survives only in a unique index is copied too. Its other columns get their defaults,
 * or else NULL, or else 0 or ''. Rows may then refer to rows that are lost: see reconcile.h. */
bool salvage(struct raw_file *from, sqlite3 *to, const char *const *models,
             struct repair_report *report, struct error *err);
