/* Names stored locations for a builder, each once, as the views would. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/store/read/id_array.h"
#include "collector/store/read/reader.h"

struct location_reader {
    struct reader *reader;
    struct builder *builder;
    struct id_array built;   /* Of struct built_location. */
    struct id_array fetched; /* Of uint32_t: a location's first in frames, plus one. */
    uint64_t run_length;     /* So many locations are fetched at a time. */
    ARRAY(struct fetched_frame {
        int64_t function; /* Its id, or without a name its start. */
        int64_t file_id;
        uint32_t binary_id, line;
        bool is_unnamed, is_inlined, is_last;
    })
    frames;
    struct map functions, binaries;
    ARRAY(struct fetched_binary {
        char *name, *build_id;
        enum code_kind kind;
    })
    binary_list;
    sqlite3_stmt *frame_rows, *function_rows, *binary_rows, *line_rows;
};

/* The number of sample rows tells whether most locations will be needed. */
void location_reader_init(struct location_reader *locations, struct reader *reader,
                          struct builder *builder, uint64_t sample_rows);
void location_reader_deinit(struct location_reader *locations);

const struct built_location *location_reader_fetch(struct location_reader *locations, uint64_t id);

/* NULL if there is no such location. */
static inline const struct built_location *location_reader_get(struct location_reader *locations,
                                                               uint64_t id)
{
    const struct built_location *known = id_array_find(&locations->built, id);
    return known && known->depth ? known : location_reader_fetch(locations, id);
}
