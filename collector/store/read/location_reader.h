/* Reads the frames of stored locations into a builder. Each location is read when it is first
 * needed, and is then cached. Failures are recorded in the db. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/store/read/id_array.h"
#include "collector/store/sqlite/db.h"

struct location_reader {
    struct db *db;
    struct builder *builder;
    struct id_array built; /* Holds a struct built_location for each location id. */
    /* Holds a uint32_t for each location id: the index of its first row in `frame_rows` plus one,
     * or 0 if its rows have not been read yet. */
    struct id_array first_rows;
    uint64_t read_ahead; /* How many consecutive locations one query reads. */
    /* The rows of _frames that have been read. Their names are only looked up if a stack needs
     * them. */
    ARRAY(struct frame_row {
        int64_t function; /* The function's id, or the frame's `start` if it is unnamed. */
        int64_t file_id;
        uint32_t binary_id, line;
        bool is_unnamed, is_inlined;
        bool is_last; /* It is the outermost frame of its location. */
    })
    frame_rows;
    struct map functions; /* Maps a binary and a function to the builder's number plus one. */
    ARRAY(struct module) modules;
    struct map module_numbers; /* Maps a binary's id to its index in `modules` plus one. */
    struct names strings;      /* Owns the strings of the modules. */
};

/* sample_rows is how many rows of samples the report selected. If there are many, most locations
 * will be needed, and the reader reads ahead. */
void location_reader_init(struct location_reader *locations, struct db *db, struct builder *builder,
                          uint64_t sample_rows);
void location_reader_deinit(struct location_reader *locations);

/* The slow path of location_reader_get. */
const struct built_location *location_reader_read(struct location_reader *locations, uint64_t id);

/* Returns NULL, and records that the database is damaged, if there is no such location. */
static inline const struct built_location *location_reader_get(struct location_reader *locations,
                                                               uint64_t id)
{
    const struct built_location *known = id_array_find(&locations->built, id);
    return known && known->depth ? known : location_reader_read(locations, id);
}
