/* Stores the names of locations in _frames, _functions and _source_files, inside a transaction. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/store.h"

/* Returns a 63-bit hash of the text, which serves as its row id. */
int64_t frame_table_hash(const char *text);

/* Inserts the frames of many locations in bulk. Some are buffered until frame_writer_finish. */
struct frame_writer {
    struct db *db;
    int64_t sweep;
    struct map stored_names;
    struct db_bulk frames;
};

void frame_writer_start(struct frame_writer *writer, struct db *db);
/* Adds a location's frames, innermost first. The location must not have stored frames. */
void frame_writer_add(struct frame_writer *writer, int64_t location_id, int64_t binary_row,
                      const struct frame *frames, size_t count);
void frame_writer_finish(struct frame_writer *writer);

void frame_table_delete(struct db *db, int64_t first_location_id, int64_t last_location_id);
/* Replaces the frames of naming->locations, unless the binary's files changed during the lookup. */
void frame_table_rename(struct db *db, const struct naming *naming);

/* Returns whether any binary that has a file has locations left to name. */
bool frame_table_has_unnamed(struct db *db);
/* Does the work of store_next_unnamed. It takes the first binary after after_row that needs names,
 * and wraps around to the start if there is none. */
void frame_table_next_unnamed(struct db *db, int64_t after_row, size_t limit,
                              struct naming *naming);
