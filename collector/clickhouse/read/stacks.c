#include "collector/clickhouse/read/stacks.h"

#include "collector/store/write/frame_table.h"

#define GIVEN_IDS "id IN (SELECT id FROM given)"

struct fetch {
    struct fleet_stacks *stacks;
    struct builder *builder;
    ARRAY(uint32_t) frames; /* Indexes into locations. */
    ARRAY(struct built_location) locations;
    struct map location_numbers; /* By id, the index plus one. */
    struct buffer ids;           /* Of what the next query is to fetch. */
    struct buffer name, module, build_id, file;
};

static void fetch_deinit(struct fetch *fetch)
{
    ARRAY_FREE(fetch->frames);
    ARRAY_FREE(fetch->locations);
    map_deinit(&fetch->location_numbers);
    struct buffer *buffers[] = {&fetch->ids, &fetch->name, &fetch->module, &fetch->build_id,
                                &fetch->file};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_deinit(buffers[i]);
}

void fleet_stacks_add(struct fleet_stacks *stacks, uint64_t id, struct cost cost)
{
    ARRAY_PUSH(stacks->list, (struct fleet_stack){id, cost});
    map_put(&stacks->numbers, MAP_KEY(0, id), stacks->list.count);
}

void fleet_stacks_deinit(struct fleet_stacks *stacks)
{
    ARRAY_FREE(stacks->list);
    map_deinit(&stacks->numbers);
}

static void add_location(struct fetch *fetch, uint64_t id)
{
    uint64_t *number = map_slot(&fetch->location_numbers, MAP_KEY(0, id));
    if (!*number) {
        ARRAY_PUSH(fetch->locations, (struct built_location){0});
        *number = fetch->locations.count;
    }
    ARRAY_PUSH(fetch->frames, (uint32_t)*number - 1);
}

/* A stack comes once for each day and collector, until ClickHouse has merged those. */
static void read_stack(void *context, struct cursor *row)
{
    struct fetch *fetch = context;
    uint64_t number = map_get(&fetch->stacks->numbers, MAP_KEY(0, cursor_u64(row)));
    enum stack_ending ending = cursor_u8(row);
    uint64_t depth = cursor_varint(row);
    const uint8_t *bytes = cursor_take_array(row, depth, sizeof(uint64_t));
    struct fleet_stack *stack =
        number && !row->failed ? &fetch->stacks->list.items[number - 1] : NULL;
    if (!stack || stack->depth > 0)
        return;
    stack->first_location = fetch->frames.count;
    stack->depth = (uint32_t)depth;
    stack->ending = ending;
    for (struct cursor ids = cursor_over(bytes, depth * sizeof(uint64_t)); ids.left > 0;)
        add_location(fetch, cursor_u64(&ids));
}

/* Returns a cursor at the first of an array's strings. */
static struct cursor take_texts(struct cursor *row, uint64_t *count)
{
    *count = cursor_varint(row);
    struct cursor first = *row;
    for (uint64_t i = 0; i < *count && !row->failed; i++)
        row_take_text(row);
    return first;
}

static void read_location(void *context, struct cursor *row)
{
    struct fetch *fetch = context;
    uint64_t count, others;
    struct cursor module = row_take_text(row), build_id = row_take_text(row);
    struct cursor names = take_texts(row, &count), symbols = take_texts(row, &others);
    struct cursor files = take_texts(row, &others);
    struct cursor lines = cursor_split(row, cursor_varint(row) * sizeof(uint32_t));
    enum frame_category kind = code_kind_category(cursor_u8(row));
    uint64_t address = cursor_u64(row);
    uint64_t number = map_get(&fetch->location_numbers, MAP_KEY(0, cursor_u64(row)));
    if (row->failed || !number)
        return;
    count = MIN(count, FRAMES_PER_LOCATION);
    for (uint64_t level = 0; level < count; level++) {
        struct stored_function function = {
            row_text(row_take_text(&names), &fetch->name), row_text(module, &fetch->module),
            row_text(build_id, &fetch->build_id), kind, row_take_text(&symbols).left == 0};
        struct stored_frame frame = {builder_function(fetch->builder, &function),
                                     level + 1 < count,
                                     row_text(row_take_text(&files), &fetch->file),
                                     function.build_id,
                                     address,
                                     cursor_u32(&lines)};
        builder_add_frame(fetch->builder, &fetch->locations.items[number - 1], &frame);
    }
}

/* Rows can be absent if a shard lost its disk, or a day is being dropped. Their samples still
 * count. */
static void mark_absent(struct fetch *fetch)
{
    ARRAY_EACH (stack, fetch->stacks->list) {
        if (stack->depth > 0)
            continue;
        *stack = (struct fleet_stack){stack->id, stack->cost, fetch->frames.count,
                                      1,         0,           ENDING_BAD_DATA};
        add_location(fetch, 0);
    }
    ARRAY_EACH (location, fetch->locations) {
        if (location->depth > 0)
            continue;
        struct stored_function function = {"[absent]", "[unknown]", "", FRAME_USER, true};
        builder_add_frame(
            fetch->builder, location,
            &(struct stored_frame){builder_function(fetch->builder, &function), false, "", ""});
    }
}

static uint32_t from_outside(const struct fetch *fetch, const struct fleet_stack *stack,
                             uint32_t level)
{
    return fetch->frames.items[stack->first_location + stack->depth - 1 - level];
}

static uint32_t count_shared(const struct fetch *fetch, const struct fleet_stack *a,
                             const struct fleet_stack *b)
{
    uint32_t level = 0, most = MIN(a->depth, b->depth);
    while (level < most && from_outside(fetch, a, level) == from_outside(fetch, b, level))
        level++;
    return level;
}

static int compare_stacks(const void *left, const void *right, void *fetch)
{
    const struct fleet_stack *a = left, *b = right;
    if (a->ending != b->ending)
        return COMPARE(a->ending, b->ending);
    uint32_t level = count_shared(fetch, a, b);
    if (level == a->depth || level == b->depth)
        return COMPARE(a->depth, b->depth);
    return COMPARE(from_outside(fetch, a, level), from_outside(fetch, b, level));
}

static void fetch_given(struct fetch *fetch, struct clickhouse *client, const char *sql,
                        clickhouse_row_reader *read_row)
{
    clickhouse_run(client, &(struct clickhouse_request){sql, .given = &fetch->ids,
                                                        .given_columns = "id UInt64",
                                                        .read_row = read_row, .context = fetch});
    fetch->ids.size = 0;
}

void fleet_stacks_build(struct fleet_stacks *stacks, struct clickhouse *client, const char *days,
                        struct builder *builder, bool adds_costs)
{
    if (stacks->list.count == 0)
        return;
    SCOPED(fetch) fetch = {stacks, builder};
    ARRAY_EACH (stack, stacks->list)
        row_put_64(&fetch.ids, stack->id);
    AUTO_FREE char *sql =
        string_format("SELECT id, ending, locations FROM _stacks WHERE %s AND " GIVEN_IDS, days);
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
    mark_absent(&fetch);

    qsort_r(stacks->list.items, stacks->list.count, sizeof(struct fleet_stack), compare_stacks,
            &fetch);
    map_clear(&stacks->numbers);
    ARRAY_EACH (stack, stacks->list) {
        uint32_t level = stack > stacks->list.items ? count_shared(&fetch, stack - 1, stack) : 0;
        for (builder_begin_stack(builder, level); level < stack->depth; level++)
            builder_push(builder, &fetch.locations.items[from_outside(&fetch, stack, level)]);
        stack->built = builder_end_stack(builder, stack->ending);
        if (adds_costs)
            builder_add_cost(builder, 0, stack->built, stack->cost);
    }
}
