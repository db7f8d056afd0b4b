/* Stores what frames have in common, in _functions and _source_files. Only the writer thread uses
 * it, inside transactions.
 *
 * A function has a row in each binary that has it. The id of the first row with a given name and
 * module is that pair's *name id*, under which the summary adds the function up. Name ids come from
 * an exact index. The other rows are found only by a cache, so two of them may be equal. */
#pragma once
#include "collector/model/location.h"
#include "collector/store/tables/id_index.h"
#include "shared/base/id_cache.h"

struct function_table {
    struct db *db;
    struct id_cache rows;
    struct id_index names;
    /* While the sweeper looks for unused rows, this is its set (id_set.h) of the used ones. */
    struct map *used;
    uint64_t resets; /* Rises whenever ids that callers have cached may have become invalid. */
};

/* A row of _functions. The strings are borrowed, and all but `module` may be NULL. */
struct function_row {
    int64_t binary_row;
    const char *name, *module, *symbol, *file;
    uint64_t start;
    bool is_inlined;
    enum language language;
    uint32_t start_line;
};

void function_table_init(struct function_table *table, struct db *db);
void function_table_deinit(struct function_table *table);
/* Discards the cached ids that a rollback has made invalid. */
void function_table_forget(struct function_table *table);
/* Call it before ending a transaction. */
void function_table_flush(struct function_table *table);

/* Finds or creates a row, and returns its id. */
int64_t function_table_intern(struct function_table *table, const struct function_row *row);
/* Finds or creates a name id. */
int64_t function_table_name_id(struct function_table *table, const char *name, const char *module);
/* Tells a running sweep that an id has just been stored somewhere. */
void function_table_keep(struct function_table *table, int64_t id);
/* Deletes rows that nothing refers to. */
void function_table_delete(struct function_table *table, const uint64_t *ids, size_t count);
