/* Reads and writes the tables about binaries: _binaries, _files and _needs. Call these functions
 * inside a transaction. */
#pragma once
#include "collector/model/binary.h"
#include "collector/store/sqlite/db.h"

/* Returns the id of the binary's row, which it creates if necessary. The row takes the path unless
 * it already has one. */
int64_t binary_table_intern(struct db *db, enum code_kind kind, const struct binary_id *id,
                            const char *path);
/* Saves the record. If its files changed or `renames` is set, this marks all the binary's locations
 * to be named again and returns true. */
bool binary_table_save(struct db *db, const struct binary_record *record, bool force_renaming);

void binary_table_load(struct db *db, int64_t row, struct binary_record *record);
/* Visits every binary that has a build-id, and each region of anonymous memory that has a file or
 * expects one. */
void binary_table_each(struct db *db, void (*visit)(void *, const struct binary_record *),
                       void *context);

void binary_table_save_need(struct db *db, const struct companion_record *need);
/* Starts a query for all missing companion files, to be read with binary_table_next_need. */
sqlite3_stmt *binary_table_query_needs(struct db *db);
/* Reads the next missing file, and the path at which an agent saw the binary that needs it. The
 * path is valid until the next call. Returns false at the end. */
bool binary_table_next_need(struct db *db, sqlite3_stmt *query, struct companion_record *need,
                            const char **binary_path);

enum binary_choice {
    BINARIES_EXPIRING, /* All, except binaries that an operator added and no agent has seen yet. */
    /* Binaries that an agent has seen and whose files can be fetched again, because none came from
     * an operator. */
    BINARIES_REPLACEABLE,
    BINARIES_WITH_FILES,
};

struct unused_binaries {
    ARRAY(struct unused_binary {
        int64_t row;
        struct binary_id id;
    })
    list;
};

/* Lists the chosen binaries that have no stored locations and have not changed since the cutoff,
 * oldest first. */
void binary_table_list_unused(struct db *db, enum binary_choice choice, int64_t cutoff,
                              struct unused_binaries *unused);
void unused_binaries_deinit(struct unused_binaries *unused);
void binary_table_delete(struct db *db, int64_t row);
