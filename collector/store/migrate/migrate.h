/* Brings the database of an earlier release up to the present schema. */
#pragma once
#include "collector/store/sqlite/db.h"

/* Does nothing if the database is up to date. Otherwise it logs its progress, and either replaces
 * the whole content in one transaction or leaves it as it was, even if the process is killed. The
 * caller must hold the directory's lock. `handle` comes from database_open_writer.
 *
 * SIGINT and SIGTERM make it fail soon, with an errno_value of EINTR. */
bool migrate_database(sqlite3 *handle, struct error *err);
/* Does the same for a database whose rows may refer to rows that are lost. It leaves out the
 * summary, so the result needs store_reconcile. */
bool migrate_damaged_database(sqlite3 *handle, struct error *err);
