/* Stores the frames of locations in _frames, and finds the locations that need names. Call these
 * functions inside a transaction. */
#pragma once
#include "collector/store/sqlite/change_log.h"
#include "collector/store/sqlite/stack_tree.h"
#include "collector/store/store.h"
#include "collector/store/tables/function_table.h"

/* Inserts the frames of many locations in bulk. Some are buffered until frame_writer_finish. */
struct frame_writer {
    struct function_table *functions;
    int64_t binary_row; /* The binary of the last location. */
    enum code_kind kind;
    char *module;
    struct db_bulk frames;
};

/* What identifies a location. The struct has no padding, so it can be hashed whole. */
struct location_row {
    int64_t binary_row;
    uint64_t address, is_return;
};

void frame_writer_start(struct frame_writer *writer, struct function_table *functions);
/* Adds a location's frames, innermost first. The location must not have stored frames. With a count
 * of 0 it gets the one frame of an address that has not been looked up. */
void frame_writer_add(struct frame_writer *writer, int64_t location_id,
                      struct location_row location, const struct frame *frames, size_t count);
void frame_writer_finish(struct frame_writer *writer);

/* Starts a query for the locations with ids from first_id through last_id. Its columns are the id
 * and the three members of struct location_row. */
sqlite3_stmt *frame_table_query_locations(struct db *db, int64_t first_id, int64_t last_id);
/* Starts a query for at most `limit` of one binary's locations, with ids after after_id and up to
 * last_id, in order. Its columns are the id, the address and is_return. */
sqlite3_stmt *frame_table_query_binary(struct db *db, int64_t binary_row, int64_t after_id,
                                       int64_t last_id, size_t limit);
/* Appends the name ids of a location's frames, innermost first. */
void frame_table_read_names(struct function_table *functions, int64_t location_id, id_list *names);
void frame_table_delete(struct db *db, int64_t location_id);
/* Replaces the frames of each naming's locations, unless its binary's files changed during the
 * lookup. */
void frame_table_rename(struct function_table *functions, struct change_log *log,
                        const struct naming *namings, size_t count);

/* Returns the lowest id of a location that is waiting for names from a file, or 0. */
int64_t frame_table_first_unnamed(struct db *db);
/* Returns whether any binary that has a file has locations left to name. */
bool frame_table_has_unnamed(struct db *db);
/* Does the work of store_next_unnamed. It takes the first binary after after_row that needs names,
 * and wraps around to the start if there is none. */
void frame_table_next_unnamed(struct db *db, int64_t after_row, size_t limit,
                              struct naming *naming);
