#include "collector/query/sqlite/stack_reader.h"

#include "collector/query/sqlite/id_array.h"

#define STACKS_SQL "SELECT id, locations, ending FROM _stacks WHERE id >= ?1 ORDER BY id"
#define FRAMES_SQL                                                                        \
    "SELECT coalesce(n.name, printf('%s+0x%x', b.name, f.start)), b.name, "               \
    "CASE WHEN ?2 THEN (SELECT path FROM _source_files WHERE id = f.file_id) END, "       \
    "CASE WHEN b.kind <= 2 THEN b.build_id END, "                                         \
    "CASE WHEN b.kind NOT IN (4, 5) THEN l.address END, f.line, "                         \
    "CASE WHEN b.kind IN (1, 2, 5, 7) THEN 1 WHEN b.kind IN (3, 4) THEN 2 ELSE 0 END, "   \
    "n.name IS NULL, f.inlined FROM _locations l JOIN _binaries b ON b.id = l.binary_id " \
    "CROSS JOIN _frames f ON f.id BETWEEN ?1 * 256 AND ?1 * 256 + 255 "                   \
    "LEFT JOIN _functions n ON n.id = f.function_id WHERE l.id = ?1 ORDER BY f.id"

enum {
    SEEK_COST_IN_ROWS = 8 /* Stepping over fewer rows is cheaper than a seek. */
};

struct stack_reader {
    struct reader *reader;
    struct builder *builder;
    sqlite3_stmt *stack_rows, *frame_rows;
    int64_t current_id;        /* Of the row that stack_rows is on, or 0. */
    struct id_array locations; /* Of struct built_location. */
};

struct stack_reader *stack_reader_create(struct reader *reader, struct builder *builder)
{
    struct stack_reader *stacks = NEW(struct stack_reader);
    *stacks = (struct stack_reader){
        .reader = reader,
        .builder = builder,
        .stack_rows = reader_prepare(reader, STACKS_SQL),
        .frame_rows = reader_prepare(reader, FRAMES_SQL),
        .locations = id_array_make(reader_integer(reader, "SELECT max(id) FROM _locations", 0),
                                   sizeof(struct built_location)),
    };
    return stacks;
}

void stack_reader_destroy(struct stack_reader *stacks)
{
    if (!stacks)
        return;
    sqlite3_finalize(stacks->stack_rows);
    sqlite3_finalize(stacks->frame_rows);
    id_array_deinit(&stacks->locations);
    free(stacks);
}

static void read_location(struct stack_reader *stacks, int64_t id, struct built_location *location)
{
    sqlite3_stmt *rows = stacks->frame_rows;
    READER_BIND(rows, id, stacks->builder->request->detail == PROFILE_LINES);
    while (reader_next(stacks->reader, rows))
        builder_add_frame(stacks->builder, location,
                          &(struct stored_frame){
                              .function = reader_text(rows, 0),
                              .module = reader_text(rows, 1),
                              .file = reader_text(rows, 2),
                              .build_id = reader_text(rows, 3),
                              .address = (uint64_t)sqlite3_column_int64(rows, 4),
                              .line = (uint32_t)sqlite3_column_int64(rows, 5),
                              .kind = (enum frame_kind)sqlite3_column_int(rows, 6),
                              .is_unnamed = sqlite3_column_int(rows, 7),
                              .is_inlined = sqlite3_column_int(rows, 8),
                          });
}

static bool move_to(struct stack_reader *stacks, int64_t id)
{
    if (stacks->current_id == 0 || id < stacks->current_id ||
        id - stacks->current_id > SEEK_COST_IN_ROWS) {
        READER_BIND(stacks->stack_rows, id);
        stacks->current_id = 0;
    }
    while (stacks->current_id < id && reader_next(stacks->reader, stacks->stack_rows))
        stacks->current_id = sqlite3_column_int64(stacks->stack_rows, 0);
    return stacks->current_id == id;
}

/* Pushes a JSON array of location ids, which as the store writes it is only digits and punctuation.
 * False if a location is unknown. */
static bool push_locations(struct stack_reader *stacks, const char *at)
{
    for (; *at; at++) {
        uint64_t id = 0;
        const char *start = at;
        for (unsigned digit; (digit = (unsigned)*at - '0') <= 9; at++)
            id = id * 10 + digit;
        if (at == start)
            continue;
        struct built_location *location = id_array_touch(&stacks->locations, id);
        if (location && location->depth == 0)
            read_location(stacks, (int64_t)id, location);
        if (!location || location->depth == 0 || !*at)
            return false;
        builder_push(stacks->builder, location);
    }
    return true;
}

uint32_t stack_reader_add(struct stack_reader *stacks, int64_t stack_id)
{
    if (move_to(stacks, stack_id) && push_locations(stacks, reader_text(stacks->stack_rows, 1)))
        return builder_end_stack(stacks->builder,
                                 (enum stack_ending)sqlite3_column_int(stacks->stack_rows, 2));
    reader_fail_damaged(stacks->reader, "samples refer to a stack or a frame that is missing");
    return 0;
}
