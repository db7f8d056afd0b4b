#include "collector/store/read/location_reader.h"

#include "collector/store/store.h"

enum {
    /* Stepping to the next row costs only a fraction of a lookup by key. Reading ahead therefore
     * pays off when most of the locations will be needed. */
    READ_AHEAD_LOCATIONS = 128,
};

void location_reader_init(struct location_reader *locations, struct db *db, struct builder *builder,
                          uint64_t sample_rows)
{
    int64_t last_id = DB_RUN(db, "SELECT max(id) FROM _locations");
    *locations = (struct location_reader){
        .db = db,
        .builder = builder,
        .built = id_array_make(last_id, sizeof(struct built_location)),
        .first_rows = id_array_make(last_id, sizeof(uint32_t)),
        .read_ahead = sample_rows >= (uint64_t)last_id ? READ_AHEAD_LOCATIONS : 1,
    };
}

void location_reader_deinit(struct location_reader *locations)
{
    id_array_deinit(&locations->built);
    id_array_deinit(&locations->first_rows);
    ARRAY_FREE(locations->frame_rows);
    map_deinit(&locations->functions);
    ARRAY_FREE(locations->modules);
    map_deinit(&locations->module_numbers);
    names_deinit(&locations->strings);
}

/* Reads the frames of a location, and those of its neighbours if the reader reads ahead. */
static void read_frame_rows(struct location_reader *locations, uint64_t id)
{
    bool needs_lines = builder_needs_lines(locations->builder);
    uint64_t first = id - id % locations->read_ahead, end = first + locations->read_ahead;
    sqlite3_stmt *row =
        DB_QUERY(locations->db,
                 "SELECT id, binary_id, function_id, inlined, start, file_id, line "
                 "FROM _frames WHERE id >= ? AND id < ?",
                 DB_INT(first * FRAMES_PER_LOCATION), DB_INT(end * FRAMES_PER_LOCATION));
    while (db_step(locations->db, row)) {
        uint64_t location_id = (uint64_t)sqlite3_column_int64(row, 0) / FRAMES_PER_LOCATION;
        uint32_t *first_row = id_array_touch(&locations->first_rows, location_id);
        if (first_row && *first_row)
            locations->frame_rows.items[locations->frame_rows.count - 1].is_last = false;
        else if (first_row)
            *first_row = (uint32_t)locations->frame_rows.count + 1;
        int64_t function_id = sqlite3_column_int64(row, 2);
        ARRAY_PUSH(locations->frame_rows,
                   (struct frame_row){
                       .function = function_id ? function_id : sqlite3_column_int64(row, 4),
                       .file_id = needs_lines ? sqlite3_column_int64(row, 5) : 0,
                       .binary_id = (uint32_t)sqlite3_column_int64(row, 1),
                       .line = needs_lines ? (uint32_t)sqlite3_column_int64(row, 6) : 0,
                       .is_unnamed = !function_id,
                       .is_inlined = sqlite3_column_int(row, 3),
                       .is_last = true,
                   });
    }
}

/* Steps a query that must have a row. If it has none, this records the damage and returns NULL,
 * whose columns read as "" and 0. */
static sqlite3_stmt *expect_row(struct db *db, sqlite3_stmt *query)
{
    if (db_step(db, query))
        return query;
    db_fail_damaged(db, "a frame refers to a name that is missing");
    return NULL;
}

static const struct module *module_of(struct location_reader *locations, uint32_t binary_id)
{
    struct db *db = locations->db;
    uint64_t *number = map_slot(&locations->module_numbers, MAP_KEY(0, binary_id));
    if (!*number) {
        sqlite3_stmt *row =
            expect_row(db, DB_QUERY(db, "SELECT kind, name, build_id FROM _binaries WHERE id = ?",
                                    DB_INT(binary_id)));
        struct module module = {
            .kind = sqlite3_column_int(row, 0),
            .name = names_copy(&locations->strings, db_text(row, 1)),
            .build_id = names_copy(&locations->strings, db_text(row, 2)),
        };
        ARRAY_PUSH(locations->modules, module);
        *number = locations->modules.count;
    }
    return &locations->modules.items[*number - 1];
}

static uint32_t function_of(struct location_reader *locations, const struct frame_row *row)
{
    struct db *db = locations->db;
    uint64_t *number =
        map_slot(&locations->functions,
                 MAP_KEY((uint64_t)row->binary_id * 2 + row->is_unnamed, row->function));
    if (*number)
        return (uint32_t)*number - 1;
    const struct module *module = module_of(locations, row->binary_id);
    struct frame frame = {0};
    if (row->is_unnamed) {
        frame.start = (uint64_t)row->function;
    } else {
        sqlite3_stmt *name =
            DB_QUERY(db, "SELECT name FROM _functions WHERE id = ?", DB_INT(row->function));
        frame.function = db_text(expect_row(db, name), 0);
    }
    *number = builder_function(locations->builder, module, &frame) + 1;
    return (uint32_t)*number - 1;
}

static void read_line(struct location_reader *locations, uint64_t id, const struct frame_row *row)
{
    struct db *db = locations->db;
    const struct module *module = module_of(locations, row->binary_id);
    sqlite3_stmt *line =
        expect_row(db, DB_QUERY(db,
                                "SELECT (SELECT path FROM _source_files WHERE id = ?), address "
                                "FROM _locations WHERE id = ?",
                                DB_INT(row->file_id), DB_INT(id)));
    builder_set_line(locations->builder, module, (uint64_t)sqlite3_column_int64(line, 1),
                     &(struct frame){.file = db_text(line, 0), .line = row->line});
}

const struct built_location *location_reader_read(struct location_reader *locations, uint64_t id)
{
    const uint32_t *first_row = id_array_touch(&locations->first_rows, id);
    if (first_row && !*first_row)
        read_frame_rows(locations, id);
    if (!first_row || !*first_row) {
        db_fail_damaged(locations->db, "a stack refers to a frame that is missing");
        return NULL;
    }
    struct built_location *built = id_array_touch(&locations->built, id);
    for (const struct frame_row *row = &locations->frame_rows.items[*first_row - 1];; row++) {
        builder_add_frame(locations->builder, built, function_of(locations, row), row->is_inlined);
        if (builder_needs_lines(locations->builder))
            read_line(locations, id, row);
        if (row->is_last)
            return built;
    }
}
