/* The names of locations: _frames with its _functions and _source_files. Call these inside a
 * transaction. */
#pragma once
#include "collector/model/binary.h"
#include "collector/store/sqlite/db.h"

enum {
    FRAMES_PER_LOCATION = 256 /* The ids that a location has for its frames. */
};

/* The id of a text, as a hash of 63 bits. */
int64_t frame_table_hash(const char *text);

/* Adds the frames of many locations. They are all in the table after frame_writer_finish. */
struct frame_writer {
    struct db *db;
    int64_t sweep;
    struct map stored_names;
    struct db_bulk frames;
};

void frame_writer_start(struct frame_writer *writer, struct db *db);
/* Takes a location's frames, innermost first. It must have none yet. */
void frame_writer_add(struct frame_writer *writer, int64_t location_id, int64_t binary_row,
                      const struct frame *frames, size_t count);
void frame_writer_finish(struct frame_writer *writer);

void frame_table_delete(struct db *db, int64_t first_location_id, int64_t last_location_id);
/* Replaces the frames of the naming's locations, unless the binary's files changed meanwhile. */
void frame_table_rename(struct db *db, const struct naming *naming);

bool frame_table_has_unnamed(struct db *db);
/* As store_next_unnamed, for the first binary after the given row, wrapping around. */
void frame_table_next_unnamed(struct db *db, int64_t after_row, size_t limit,
                              struct naming *naming);
