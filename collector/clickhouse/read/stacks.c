/* One query fetches the location ids of the stacks, and a second fetches the frames of those
 * locations. Each query uploads the ids that it needs as the temporary table `given`. */
#include "collector/clickhouse/read/stacks.h"

#include <inttypes.h>

#define GIVEN_IDS "id IN (SELECT id FROM given)"

struct fetch {
    struct selected_stacks *stacks;
    struct builder *builder;
    struct map stack_numbers; /* Maps a stack's id to its index plus one, until they are sorted. */
    /* The locations of all stacks, each stack leaf first, as indexes into `locations`. */
    ARRAY(uint32_t) stack_locations;
    ARRAY(struct built_location) locations;
    struct map location_numbers; /* Maps a location's id to its index plus one. */
    struct buffer ids;           /* The ids that the next query fetches, as RowBinary. */
    struct buffer name, module, build_id, file; /* Scratch space for the strings of one frame. */
};

static void fetch_deinit(struct fetch *fetch)
{
    map_deinit(&fetch->stack_numbers);
    ARRAY_FREE(fetch->stack_locations);
    ARRAY_FREE(fetch->locations);
    map_deinit(&fetch->location_numbers);
    struct buffer *buffers[] = {&fetch->ids, &fetch->name, &fetch->module, &fetch->build_id,
                                &fetch->file};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_deinit(buffers[i]);
}

static void add_location(struct fetch *fetch, uint64_t id)
{
    uint64_t *number = map_slot(&fetch->location_numbers, MAP_KEY(0, id));
    if (!*number) {
        ARRAY_PUSH(fetch->locations, (struct built_location){0});
        *number = fetch->locations.count;
    }
    ARRAY_PUSH(fetch->stack_locations, (uint32_t)*number - 1);
}

/* The same stack can be returned several times: once for each day that uses it, and once for each
 * collector until ClickHouse merges their rows. Only the first row is used. */
static void read_stack(void *context, struct cursor *row)
{
    struct fetch *fetch = context;
    uint64_t number = map_get(&fetch->stack_numbers, MAP_KEY(0, cursor_u64(row)));
    enum stack_ending ending = cursor_u8(row);
    uint64_t depth = cursor_varint(row);
    const uint8_t *bytes = cursor_take_array(row, depth, sizeof(uint64_t));
    if (row->failed || !number)
        return;
    struct selected_stack *stack = &fetch->stacks->list.items[number - 1];
    if (stack->depth > 0)
        return;
    stack->first_location = fetch->stack_locations.count;
    stack->depth = (uint32_t)depth;
    stack->ending = ending;
    for (struct cursor ids = cursor_over(bytes, depth * sizeof(uint64_t)); ids.left > 0;)
        add_location(fetch, cursor_u64(&ids));
}

/* Skips over an array of strings, and returns a cursor at its first string. */
static struct cursor take_texts(struct cursor *row, uint64_t *count)
{
    *count = cursor_varint(row);
    struct cursor first = *row;
    for (uint64_t i = 0; i < *count && !row->failed; i++)
        row_take_text(row);
    return first;
}

/* The views need a name for every frame, so a frame without one is stored as module+0xOFFSET with
 * an empty symbol. This turns such a frame back into its offset. */
static struct frame decode_frame(const char *name, bool has_symbol)
{
    const char *offset = has_symbol ? NULL : strrchr(name, '+');
    if (offset && text_starts_with(offset, "+0x"))
        return (struct frame){.start = strtoull(offset + 1, NULL, 16)};
    return (struct frame){.function = name};
}

static void read_location(void *context, struct cursor *row)
{
    struct fetch *fetch = context;
    uint64_t count, ignored;
    struct cursor module_name = row_take_text(row);
    struct cursor build_id = row_take_text(row);
    struct cursor names = take_texts(row, &count);
    struct cursor symbols = take_texts(row, &ignored);
    struct cursor files = take_texts(row, &ignored);
    struct cursor lines = cursor_split(row, cursor_varint(row) * sizeof(uint32_t));
    enum code_kind kind = cursor_u8(row);
    uint64_t address = cursor_u64(row);
    uint64_t number = map_get(&fetch->location_numbers, MAP_KEY(0, cursor_u64(row)));
    if (row->failed || !number)
        return;

    struct builder *builder = fetch->builder;
    struct module module = {kind, row_text(module_name, &fetch->module),
                            row_text(build_id, &fetch->build_id)};
    count = MIN(count, BUILDER_MAX_LOCATION_FRAMES);
    for (uint64_t level = 0; level < count; level++) {
        const char *name = row_text(row_take_text(&names), &fetch->name);
        struct frame frame = decode_frame(name, row_take_text(&symbols).left > 0);
        builder_add_frame(builder, &fetch->locations.items[number - 1],
                          builder_function(builder, &module, &frame), level + 1 < count);
        if (builder_needs_lines(builder)) {
            frame.file = row_text(row_take_text(&files), &fetch->file);
            frame.line = cursor_u32(&lines);
            builder_set_line(builder, &module, address, &frame);
        }
    }
}

/* A stack or a location can be missing if a shard lost its disk, or if its day is being dropped. It
 * gets a placeholder frame, so that its samples still count. No real location has the id 0. */
static void replace_missing(struct fetch *fetch)
{
    ARRAY_EACH (stack, fetch->stacks->list) {
        if (stack->depth > 0)
            continue;
        stack->first_location = fetch->stack_locations.count;
        stack->depth = 1;
        stack->ending = ENDING_BAD_DATA;
        add_location(fetch, 0);
    }
    ARRAY_EACH (location, fetch->locations)
        if (location->depth == 0)
            builder_add_absent_frame(fetch->builder, location);
}

/* Returns the location at a level of a stack, where level 0 is the outermost. */
static uint32_t location_at(const struct fetch *fetch, const struct selected_stack *stack,
                            uint32_t level)
{
    return fetch->stack_locations.items[stack->first_location + stack->depth - 1 - level];
}

/* Returns how many outermost locations two stacks have in common. */
static uint32_t count_shared(const struct fetch *fetch, const struct selected_stack *a,
                             const struct selected_stack *b)
{
    uint32_t level = 0, most = MIN(a->depth, b->depth);
    while (level < most && location_at(fetch, a, level) == location_at(fetch, b, level))
        level++;
    return level;
}

/* Sorts stacks into the order in which the builder can share the most nodes between them. */
static int compare_stacks(const void *left, const void *right, void *fetch)
{
    const struct selected_stack *a = left, *b = right;
    if (a->ending != b->ending)
        return COMPARE(a->ending, b->ending);
    uint32_t level = count_shared(fetch, a, b);
    if (level == a->depth || level == b->depth)
        return COMPARE(a->depth, b->depth);
    return COMPARE(location_at(fetch, a, level), location_at(fetch, b, level));
}

static void fetch_given(struct fetch *fetch, struct clickhouse *client, const char *sql,
                        clickhouse_row_reader *read_row)
{
    struct clickhouse_request request = {
        .sql = sql,
        .given_rows = &fetch->ids,
        .given_columns = "id UInt64",
        .read_row = read_row,
        .context = fetch,
    };
    clickhouse_run(client, &request);
    fetch->ids.size = 0;
}

void selected_stacks_build(struct selected_stacks *stacks, struct clickhouse *client,
                           uint32_t first_day, uint32_t last_day, struct builder *builder)
{
    if (stacks->list.count == 0)
        return;
    SCOPED(fetch) fetch = {.stacks = stacks, .builder = builder};
    for (size_t i = 0; i < stacks->list.count; i++) {
        row_put_64(&fetch.ids, stacks->list.items[i].id);
        map_put(&fetch.stack_numbers, MAP_KEY(0, stacks->list.items[i].id), i + 1);
    }
    AUTO_FREE char *sql = string_format("SELECT id, ending, locations FROM _stacks WHERE day "
                                        "BETWEEN %" PRIu32 " AND %" PRIu32 " AND " GIVEN_IDS,
                                        first_day, last_day);
    fetch_given(&fetch, client, sql, read_stack);

    MAP_EACH (entry, &fetch.location_numbers)
        row_put_64(&fetch.ids, entry->key.low);
    fetch_given(
        &fetch, client,
        "SELECT argMax((module, build_id, functions, symbols, files, lines, kind, address), "
        "version), id FROM _locations WHERE " GIVEN_IDS " GROUP BY id",
        read_location);
    if (client->failed)
        return;
    replace_missing(&fetch);

    qsort_r(stacks->list.items, stacks->list.count, sizeof(struct selected_stack), compare_stacks,
            &fetch);
    ARRAY_EACH (stack, stacks->list) {
        uint32_t level = stack > stacks->list.items ? count_shared(&fetch, stack - 1, stack) : 0;
        builder_begin_stack(builder, level);
        for (; level < stack->depth; level++)
            builder_push(builder, &fetch.locations.items[location_at(&fetch, stack, level)]);
        stack->built = builder_end_stack(builder, stack->ending, stack->cost);
    }
}
