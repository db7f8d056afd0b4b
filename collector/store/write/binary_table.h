/* The rows of _binaries and _files. Call these inside a transaction. */
#pragma once
#include "collector/model/binary.h"
#include "collector/store/sqlite/db.h"

/* Finds or creates the binary's row, and gives it the path if it has none yet. */
int64_t binary_table_intern(struct db *db, enum code_kind kind, const struct binary_id *id,
                            const char *path);
/* Returns whether its files changed, which leaves all its locations to be named again. */
bool binary_table_save(struct db *db, const struct binary_record *record, bool renames);

void binary_table_load(struct db *db, int64_t row, struct binary_record *record);
/* Visits the binaries of the kinds that can have files. */
void binary_table_each(struct db *db, void (*visit)(void *, const struct binary_record *),
                       void *context);

void binary_table_save_need(struct db *db, const struct binary_need *need);
void binary_table_each_need(struct db *db, void (*visit)(void *, const struct binary_need *),
                            void *context);

enum binary_choice {
    BINARIES_EXPIRING,    /* All but what an operator added ahead of its samples. */
    BINARIES_REPLACEABLE, /* Those that were sampled, and have files but none from an operator. */
    BINARIES_WITH_FILES,
};

struct unused_binaries {
    ARRAY(struct unused_binary {
        int64_t row;
        struct binary_id id;
    })
    list;
};

/* Lists, oldest first, the binaries without locations that have not changed since the cutoff. */
void binary_table_list_unused(struct db *db, enum binary_choice choice, int64_t cutoff,
                              struct unused_binaries *unused);
void unused_binaries_deinit(struct unused_binaries *unused);
void binary_table_delete(struct db *db, int64_t row);
