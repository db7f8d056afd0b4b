#include "collector/store/read/location_reader.h"

#include <inttypes.h>

#include "collector/store/write/frame_table.h"

enum {
    /* Stepping to the next row costs a fraction of a seek, which pays if many are needed. */
    LONG_RUN = 128,
};

void location_reader_init(struct location_reader *locations, struct reader *reader,
                          struct builder *builder, uint64_t sample_rows)
{
    int64_t last_id = reader_integer(reader, "SELECT max(id) FROM _locations", 0);
    *locations = (struct location_reader){
        reader,
        builder,
        id_array_make(last_id, sizeof(struct built_location)),
        id_array_make(last_id, sizeof(uint32_t)),
        sample_rows >= (uint64_t)last_id ? LONG_RUN : 1,
        .frame_rows =
            reader_prepare(reader, "SELECT id, binary_id, function_id, inlined, start, "
                                   "file_id, line FROM _frames WHERE id >= ?1 AND id < ?2"),
        .function_rows = reader_prepare(reader, "SELECT name FROM _functions WHERE id = ?1"),
        .binary_rows =
            reader_prepare(reader, "SELECT name, build_id, kind FROM _binaries WHERE id = ?1"),
        .line_rows =
            reader_prepare(reader, "SELECT (SELECT path FROM _source_files WHERE id = ?2), "
                                   "address FROM _locations WHERE id = ?1"),
    };
}

void location_reader_deinit(struct location_reader *locations)
{
    id_array_deinit(&locations->built);
    id_array_deinit(&locations->fetched);
    ARRAY_FREE(locations->frames);
    map_deinit(&locations->functions);
    map_deinit(&locations->binaries);
    ARRAY_EACH (binary, locations->binary_list) {
        free(binary->name);
        free(binary->build_id);
    }
    ARRAY_FREE(locations->binary_list);
    sqlite3_finalize(locations->frame_rows);
    sqlite3_finalize(locations->function_rows);
    sqlite3_finalize(locations->binary_rows);
    sqlite3_finalize(locations->line_rows);
}

static void fetch_run(struct location_reader *locations, uint64_t id)
{
    sqlite3_stmt *rows = locations->frame_rows;
    bool has_lines = locations->builder->request->detail == PROFILE_LINES;
    int64_t first = (int64_t)(id - id % locations->run_length),
            end = first + (int64_t)locations->run_length;
    READER_BIND(rows, first * FRAMES_PER_LOCATION, end * FRAMES_PER_LOCATION);
    while (reader_next(locations->reader, rows)) {
        uint64_t owner = (uint64_t)sqlite3_column_int64(rows, 0) / FRAMES_PER_LOCATION;
        uint32_t *first_frame = id_array_touch(&locations->fetched, owner);
        if (first_frame && *first_frame)
            locations->frames.items[locations->frames.count - 1].is_last = false;
        else if (first_frame)
            *first_frame = (uint32_t)locations->frames.count + 1;
        int64_t function_id = sqlite3_column_int64(rows, 2);
        ARRAY_PUSH(locations->frames,
                   (struct fetched_frame){
                       .function = function_id ?: sqlite3_column_int64(rows, 4),
                       .file_id = has_lines ? sqlite3_column_int64(rows, 5) : 0,
                       .binary_id = (uint32_t)sqlite3_column_int64(rows, 1),
                       .line = has_lines ? (uint32_t)sqlite3_column_int64(rows, 6) : 0,
                       .is_unnamed = !function_id,
                       .is_inlined = sqlite3_column_int(rows, 3),
                       .is_last = true,
                   });
    }
}

/* Moves to the one row that the parameters select. */
static bool find_row(struct location_reader *locations, sqlite3_stmt *rows, int64_t id,
                     int64_t other_id)
{
    READER_BIND(rows, id, other_id);
    if (reader_next(locations->reader, rows))
        return true;
    reader_fail_damaged(locations->reader, "a frame refers to a name that is missing");
    return false;
}

static const struct fetched_binary *binary_of(struct location_reader *locations, uint32_t id)
{
    uint64_t *number = map_slot(&locations->binaries, MAP_KEY(0, id));
    if (!*number) {
        sqlite3_stmt *row =
            find_row(locations, locations->binary_rows, id, 0) ? locations->binary_rows : NULL;
        enum code_kind kind = sqlite3_column_int(row, 2);
        ARRAY_PUSH(
            locations->binary_list,
            (struct fetched_binary){
                string_copy(reader_text(row, 0)),
                string_copy(code_kind_has(kind, CODE_HAS_BUILD_ID) ? reader_text(row, 1) : ""),
                kind});
        *number = locations->binary_list.count;
    }
    return &locations->binary_list.items[*number - 1];
}

static uint32_t function_of(struct location_reader *locations, const struct fetched_frame *frame)
{
    uint64_t *number =
        map_slot(&locations->functions,
                 MAP_KEY((uint64_t)frame->binary_id * 2 + frame->is_unnamed, frame->function));
    if (*number)
        return (uint32_t)*number - 1;
    const struct fetched_binary *binary = binary_of(locations, frame->binary_id);
    AUTO_FREE char *offset =
        frame->is_unnamed ? string_format("%s+0x%" PRIx64, binary->name, (uint64_t)frame->function)
                          : NULL;
    const char *name = offset ?: "";
    if (!offset && find_row(locations, locations->function_rows, frame->function, 0))
        name = reader_text(locations->function_rows, 0);
    struct stored_function function = {name, binary->name, binary->build_id,
                                       code_kind_category(binary->kind), frame->is_unnamed};
    *number = builder_function(locations->builder, &function) + 1;
    return (uint32_t)*number - 1;
}

static void add_frame(struct location_reader *locations, uint64_t id, struct built_location *built,
                      const struct fetched_frame *frame)
{
    struct stored_frame stored = {function_of(locations, frame), frame->is_inlined, "", ""};
    if (locations->builder->request->detail == PROFILE_LINES &&
        find_row(locations, locations->line_rows, (int64_t)id, frame->file_id)) {
        const struct fetched_binary *binary = binary_of(locations, frame->binary_id);
        stored.file = reader_text(locations->line_rows, 0);
        stored.build_id = binary->build_id;
        stored.line = frame->line;
        if (!code_kind_has(binary->kind, CODE_IS_NAMED))
            stored.address = (uint64_t)sqlite3_column_int64(locations->line_rows, 1);
    }
    builder_add_frame(locations->builder, built, &stored);
}

const struct built_location *location_reader_fetch(struct location_reader *locations, uint64_t id)
{
    const uint32_t *first = id_array_touch(&locations->fetched, id);
    if (first && !*first && !locations->reader->failed)
        fetch_run(locations, id);
    if (!first || !*first) {
        reader_fail_damaged(locations->reader, "a stack refers to a frame that is missing");
        return NULL;
    }
    struct built_location *built = id_array_touch(&locations->built, id);
    const struct fetched_frame *frame = &locations->frames.items[*first - 1];
    do
        add_frame(locations, id, built, frame);
    while (!frame++->is_last);
    return built;
}
