#include "collector/query/sqlite/stack_reader.h"

#include "collector/query/sqlite/id_array.h"

#define STACKS_SQL "SELECT id, locations FROM _stacks WHERE id >= ?1 ORDER BY id"
#define FRAMES_SQL                                                                       \
    "SELECT coalesce(n.name, printf('%s+0x%x', b.name, f.start)), "                      \
    "CASE WHEN NOT ?2 THEN b.name WHEN b.kind <= 2 THEN b.build_id END, n.name IS NULL " \
    "FROM _locations l JOIN _binaries b ON b.id = l.binary_id "                          \
    "CROSS JOIN _frames f ON f.id BETWEEN ?1 * 256 AND ?1 * 256 + 255 "                  \
    "LEFT JOIN _functions n ON n.id = f.function_id WHERE l.id = ?1 ORDER BY f.id"

enum {
    SEEK_COST_IN_ROWS = 8 /* Stepping over fewer rows is cheaper than a seek. */
};

struct location {
    uint32_t function;    /* The innermost; most locations have no other. */
    uint32_t first_outer; /* In outer_functions. */
    uint16_t depth;       /* 0 until it has been read. */
    uint16_t marks;       /* The filter's, over all its functions. */
};

struct stack_reader {
    struct reader *reader;
    const struct filter *filter;
    bool modules_by_build_id;
    struct profile *profile;
    sqlite3_stmt *stack_rows, *frame_rows;
    int64_t current_id; /* Of the row that stack_rows is on, or 0. */
    struct id_array locations;
    ARRAY(uint32_t) outer_functions;
    ARRAY(uint8_t) marks; /* By function. */
};

struct stack_reader *stack_reader_create(struct reader *reader,
                                         const struct profile_request *request,
                                         struct profile *profile)
{
    struct stack_reader *stacks = NEW(struct stack_reader);
    *stacks = (struct stack_reader){
        .reader = reader,
        .filter = request->filter,
        .modules_by_build_id = request->modules_by_build_id,
        .profile = profile,
        .stack_rows = reader_prepare(reader, STACKS_SQL),
        .frame_rows = reader_prepare(reader, FRAMES_SQL),
        .locations = id_array_make(reader_integer(reader, "SELECT max(id) FROM _locations", 0),
                                   sizeof(struct location)),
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
    ARRAY_FREE(stacks->outer_functions);
    ARRAY_FREE(stacks->marks);
    free(stacks);
}

static void read_location(struct stack_reader *stacks, int64_t id, struct location *location)
{
    sqlite3_stmt *rows = stacks->frame_rows;
    location->first_outer = (uint32_t)stacks->outer_functions.count;
    for (READER_BIND(rows, id, stacks->modules_by_build_id); reader_next(stacks->reader, rows);
         location->depth++) {
        uint32_t function =
            profile_intern_function(stacks->profile, reader_text(rows, 0), reader_text(rows, 1));
        stacks->profile->functions.items[function].is_unnamed = sqlite3_column_int(rows, 2);
        while (stacks->marks.count <= function) {
            const char *name =
                profile_function_name(stacks->profile, (uint32_t)stacks->marks.count);
            ARRAY_PUSH(stacks->marks, (uint8_t)filter_mark_function(stacks->filter, name));
        }
        location->marks |= stacks->marks.items[function];
        if (location->depth == 0)
            location->function = function;
        else
            ARRAY_PUSH(stacks->outer_functions, function);
    }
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

/* Appends the frames of a JSON array of location ids, which as the store writes it is only digits
 * and punctuation. False if a location is unknown. */
static bool append_frames(struct stack_reader *stacks, const char *at, unsigned *marks)
{
    struct profile *profile = stacks->profile;
    for (; *at; at++) {
        uint64_t id = 0;
        const char *start = at;
        for (unsigned digit; (digit = (unsigned)*at - '0') <= 9; at++)
            id = id * 10 + digit;
        if (at == start)
            continue;
        struct location *location = id_array_touch(&stacks->locations, id);
        if (location && location->depth == 0)
            read_location(stacks, (int64_t)id, location);
        if (!location || location->depth == 0 || !*at)
            return false;
        *marks |= location->marks;
        ARRAY_PUSH(profile->frames, location->function);
        for (uint32_t i = 0; i + 1 < location->depth; i++)
            ARRAY_PUSH(profile->frames, stacks->outer_functions.items[location->first_outer + i]);
    }
    return true;
}

bool stack_reader_add(struct stack_reader *stacks, int64_t stack_id)
{
    struct profile *profile = stacks->profile;
    size_t first_frame = profile->frames.count;
    unsigned marks = 0;
    if (!move_to(stacks, stack_id) ||
        !append_frames(stacks, reader_text(stacks->stack_rows, 1), &marks) ||
        profile->frames.count == first_frame)
        reader_fail_damaged(stacks->reader, "samples refer to a stack or a frame that is missing");
    if (stacks->reader->failed || !filter_accepts_marks(stacks->filter, marks)) {
        profile->frames.count = first_frame;
        return false;
    }
    uint32_t depth = (uint32_t)(profile->frames.count - first_frame);
    ARRAY_PUSH(profile->stacks, (struct profile_stack){first_frame, depth});
    return true;
}
