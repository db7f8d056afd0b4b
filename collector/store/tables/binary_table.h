/* Reads and writes _binaries, _files and _needs. Call these functions inside a transaction. */
#pragma once
#include "collector/model/binary.h"
#include "collector/store/sqlite/db.h"

/* Finds or creates the binary's row, and returns its id. If the row has no path, it gets `path`. */
int64_t binary_table_intern(struct db *db, enum code_kind kind, const struct binary_id *id,
                            const char *path);
/* Saves the record. If it has a new file or force_renaming is set, this returns true, and marks all
 * the binary's locations to be named again unless their names would then be poorer. */
bool binary_table_save(struct db *db, const struct binary_record *record, bool force_renaming);

void binary_table_load(struct db *db, int64_t row, struct binary_record *record);

void binary_table_save_companion(struct db *db, const struct companion_record *reference);
/* Starts a query for all missing debuglink, dwz and dwo files, for the function below. */
sqlite3_stmt *binary_table_query_companions(struct db *db);
/* Reads the next missing file, and the path at which an agent saw the binary that needs it. The
 * path is valid until the next call. Returns false at the end. */
bool binary_table_next_companion(struct db *db, sqlite3_stmt *query,
                                 struct companion_record *reference, const char **binary_path);

enum binary_choice {
    BINARIES_EXPIRING, /* All unused ones, except those that an operator added and no agent saw. */
    BINARIES_REPLACEABLE, /* Those that an agent has seen, unless an operator added their files. */
};

/* Starts a query for the binaries that match `choice`, are in no stored stack, and have not changed
 * since the cutoff, oldest first. */
sqlite3_stmt *binary_table_query_unused(struct db *db, enum binary_choice choice, int64_t cutoff);
/* Reads the next binary of that query. Returns false at the end. */
bool binary_table_next_unused(struct db *db, sqlite3_stmt *query, int64_t *row,
                              struct binary_id *id);
