#include "collector/store/summary/stack_names.h"

#include "collector/store/sqlite/id_text.h"

enum {
    MAX_CACHED_LOCATIONS = 1 << 18,
    RANGE_LENGTHS = 2 * FRAMES_PER_LOCATION,
};

void stack_names_reset(struct stack_names *names)
{
    ARRAY_FREE(names->functions);
    map_deinit(&names->numbers);
    map_deinit(&names->numbers_by_row);
    map_deinit(&names->locations);
    ARRAY_FREE(names->location_frames);
    ARRAY_FREE(names->name_ids);
    for (size_t i = 0; i < NAME_VERSION_COUNT; i++) {
        ARRAY_FREE(names->stacks[i].frames);
        ARRAY_FREE(names->stacks[i].levels);
    }
}

void stack_names_prepare(struct stack_names *names)
{
    if (names->table_resets != names->table->resets ||
        names->locations.count > MAX_CACHED_LOCATIONS)
        stack_names_reset(names);
    names->table_resets = names->table->resets;
    names->round = DB_RUN(names->table->db, "SELECT iif(EXISTS (SELECT 1 FROM _old_names),"
                                            " rename_round, -1) FROM _store");
}

static uint32_t number_of(struct stack_names *names, uint64_t name_id)
{
    uint64_t *number = map_slot(&names->numbers, MAP_KEY(name_id, 0));
    if (!*number) {
        struct db *db = names->table->db;
        sqlite3_stmt *row =
            DB_QUERY(db, "SELECT name FROM _functions WHERE id = ?", DB_INT(name_id));
        AUTO_FREE char *name = string_copy(db_step(db, row) ? db_text(row, 0) : "");
        for (char *c = name; (c = strpbrk(c, ";\n"));)
            *c = *c == ';' ? ':' : ' ';
        ARRAY_PUSH(names->functions,
                   (struct counted_function){(int64_t)name_id, map_key_of_string(name).low});
        *number = names->functions.count;
    }
    return (uint32_t)*number - 1;
}

/* Fills names->name_ids. The oldest round that the stack has not been recounted for decides. */
static void read_name_ids(struct stack_names *names, uint64_t location_id,
                          enum name_version version)
{
    struct db *db = names->table->db;
    names->name_ids.count = 0;
    if (names->round >= 0) {
        sqlite3_stmt *row = DB_QUERY(
            db,
            "SELECT names FROM _old_names WHERE round IN (?, ?) AND location_id = ? ORDER BY round",
            DB_INT(names->round - (version == NAMES_TO_RECOUNT)), DB_INT(names->round),
            DB_INT(location_id));
        const char *text = db_step(db, row) ? db_text(row, 0) : "";
        for (uint64_t id; id_text_next(&text, &id) && names->name_ids.count < FRAMES_PER_LOCATION;)
            ARRAY_PUSH(names->name_ids, id);
    }
    if (names->name_ids.count == 0)
        frame_table_read_names(names->table, (int64_t)location_id, &names->name_ids);
    if (names->name_ids.count == 0) {
        db_fail_damaged(db, "a stack refers to a frame that is missing");
        ARRAY_PUSH(names->name_ids, 0);
    }
}

/* Returns the start of the location's range in location_frames * RANGE_LENGTHS + its length. */
static uint64_t range_of(struct stack_names *names, uint64_t location_id, enum name_version version)
{
    uint64_t *range = map_slot(&names->locations, MAP_KEY(version, location_id));
    if (!*range) {
        read_name_ids(names, location_id, version);
        *range = names->location_frames.count * RANGE_LENGTHS + names->name_ids.count;
        for (size_t i = names->name_ids.count; i-- > 0;)
            ARRAY_PUSH(names->location_frames, number_of(names, names->name_ids.items[i]));
    }
    return *range;
}

/* Returns the number of a row of _functions plus one, or 0 if its frames each have their own name.
 */
static uint64_t number_of_row(struct stack_names *names, int64_t id)
{
    uint64_t *number = map_slot(&names->numbers_by_row, MAP_KEY(id, 0));
    if (!*number) {
        int64_t name_id =
            DB_RUN(names->table->db,
                   "SELECT coalesce(same_as, id) FROM _functions WHERE id = ? AND name NOT NULL",
                   DB_INT(id));
        *number = name_id ? number_of(names, (uint64_t)name_id) + 1 : UINT64_MAX;
    }
    return *number == UINT64_MAX ? 0 : *number;
}

struct range_reader {
    struct stack_names *names;
    size_t first_frame; /* Where the current location starts in location_frames. */
    bool lacks_name;
};

/* Takes the frames from the last to the first, so that each location's come outermost first. */
static void read_frame(void *context, sqlite3_value **columns)
{
    struct range_reader *reader = context;
    struct stack_names *names = reader->names;
    uint64_t id = (uint64_t)sqlite3_value_int64(columns[0]);
    uint64_t number = number_of_row(names, sqlite3_value_int64(columns[1]));
    reader->lacks_name |= number == 0;
    ARRAY_PUSH(names->location_frames, (uint32_t)(number - 1));
    if (id % FRAMES_PER_LOCATION > 0)
        return;
    size_t count = names->location_frames.count - reader->first_frame;
    if (!reader->lacks_name && count <= FRAMES_PER_LOCATION)
        map_put(&names->locations, MAP_KEY(NAMES_RECOUNTED, id / FRAMES_PER_LOCATION),
                reader->first_frame * RANGE_LENGTHS + count);
    *reader = (struct range_reader){names, names->location_frames.count};
}

void stack_names_read_new(struct stack_names *names, int64_t first_id, int64_t last_id)
{
    struct range_reader reader = {names, names->location_frames.count};
    const struct db_visitor visitor = {read_frame, &reader};
    DB_RUN(names->table->db,
           "SELECT 1 FROM _frames WHERE id BETWEEN ? * 256 AND ? * 256 + 255"
           " AND visit_row(?, id, function_id) ORDER BY id DESC",
           DB_INT(MAX(first_id, last_id - MAX_CACHED_LOCATIONS)), DB_INT(last_id),
           DB_VISITOR(&visitor));
}

void stack_names_advance(struct stack_names *names, const struct walked_stack *stack)
{
    for (size_t i = 0; i < NAME_VERSION_COUNT; i++)
        names->stacks[i].levels.count = MIN(names->stacks[i].levels.count, stack->shared);
}

const struct named_stack *stack_names_get(struct stack_names *names,
                                          const struct walked_stack *stack,
                                          enum name_version version)
{
    struct named_stack *named = &names->stacks[version];
    struct named_level level = {0};
    if (named->levels.count > 0)
        level = named->levels.items[named->levels.count - 1];
    named->frames.count = level.frame_count;
    while (named->levels.count < stack->depth) {
        uint64_t range = range_of(names, stack->locations[named->levels.count], version);
        const uint32_t *frames = &names->location_frames.items[range / RANGE_LENGTHS];
        for (size_t i = 0; i < range % RANGE_LENGTHS; i++) {
            level.hash = hash_word(level.hash + names->functions.items[frames[i]].hash);
            ARRAY_PUSH(named->frames, frames[i]);
        }
        level.frame_count = named->frames.count;
        ARRAY_PUSH(named->levels, level);
    }
    return named;
}
