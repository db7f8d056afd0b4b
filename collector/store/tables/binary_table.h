/* Reads and writes _binaries, _files and _needs. Call these functions inside a transaction. */
#pragma once
#include "collector/model/binary.h"
#include "collector/store/sqlite/db.h"

/* Finds or creates the binary's row, and returns its id. If the row has no path, it gets `path`. */
int64_t binary_table_intern(struct db *db, enum code_kind kind, const struct binary_id *id,
                            const char *path);
/* Saves the record. If its files changed or force_renaming is set, this marks all the binary's
 * locations to be named again and returns true. */
bool binary_table_save(struct db *db, const struct binary_record *record, bool force_renaming);

void binary_table_load(struct db *db, int64_t row, struct binary_record *record);
/* Visits the binaries with a build-id, and the anonymous memory mappings whose code has been
 * fetched or may still be. */
void binary_table_each(struct db *db, void (*visit)(void *, const struct binary_record *),
                       void *context);

void binary_table_save_companion(struct db *db, const struct companion_record *reference);
/* Starts a query for all missing debuglink, dwz and dwo files, for binary_table_next_need. */
sqlite3_stmt *binary_table_query_companions(struct db *db);
/* Reads the next missing file, and the path at which an agent saw the binary that needs it. The
 * path is valid until the next call. Returns false at the end. */
bool binary_table_next_companion(struct db *db, sqlite3_stmt *query,
                                 struct companion_record *reference, const char **binary_path);

enum binary_choice {
    BINARIES_EXPIRING, /* All unused ones, except those that an operator added and no agent saw. */
    /* Binaries that an agent has seen and can be fetched again, as no operator added their
     * files. */
    BINARIES_REPLACEABLE,
    BINARIES_WITH_FILES,
};

struct unused_binary {
    int64_t row;
    struct binary_id id;
};
typedef ARRAY(struct unused_binary) unused_binaries;

/* Lists the binaries that match `choice`, are in no stored stack, and have not changed since the
 * cutoff, oldest first. */
void binary_table_list_unused(struct db *db, enum binary_choice choice, int64_t cutoff,
                              unused_binaries *unused);
