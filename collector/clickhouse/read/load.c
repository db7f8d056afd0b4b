/* The steps of collector/profile/load.h for ClickHouse. No individual sample leaves the server.
 *
 * ClickHouse selects the samples and adds them up by stack. The stacks are then fetched and
 * filtered here, so that --focus and --ignore mean the same for every source. For a grouped profile
 * a second query uploads the number that the builder gave each stack, and ClickHouse adds the
 * samples up again by that number and by group. */
#include "collector/clickhouse/read/load.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/host_times.h"
#include "collector/clickhouse/read/range.h"
#include "collector/profile/load.h"

/* ClickHouse's sums wrap around on overflow. The high and low halves of the weights are therefore
 * added separately, and take_cost joins them. */
#define COST "sum(count), sum(bitShiftRight(weight, 32)), sum(bitAnd(weight, 4294967295))"
/* SQL for how long one host was sampled in one time bucket. An agent's batches can overlap, so the
 * sum of their times is capped by the time from the start of the first to the end of the last. */
#define WATCHED "least(sum(watched_ms), greatest(max(end_ms) - min(first_ms), 0))"

/* A stack that occurs in the samples that passed the filter. */
struct selected_stack {
    uint64_t id;
    struct cost cost;
    double variance;
    size_t first_location; /* Where its locations start in stack_locations. */
    uint32_t depth;        /* 0 until the stack has been fetched. */
    uint32_t built;        /* Its node in the call tree, from builder_end_stack. */
    enum stack_ending ending;
};

struct load {
    struct profile_load common;
    struct clickhouse *client;
    struct map bucket_numbers; /* Maps a time and a duration to the bucket's index plus one. */
    ARRAY(struct selected_stack) stacks;
    uint32_t first_day, last_day; /* The range of partitions that hold the selected samples. */
    struct buffer scratch;
    bool has_voided_attempts, has_schema_2;
    const char *thinned; /* The column of that name, or "0" if the database lacks it. */
    bool is_thinned;     /* Some selected rows are thinned, so their variances must be read. */
    /* These are SQL conditions. on_series is the filter on host, comm, labels and so on. on_hosts
     * selects the event, and every host that has samples that match on_series. on_coverage and
     * on_samples add the range of time to on_hosts, in the form that suits each table. */
    char *on_spans; /* The same as on_hosts, for a table without attempts. */
    char *on_series, *on_hosts, *on_coverage, *on_samples;
};

static void load_deinit(struct load *load)
{
    profile_load_deinit(&load->common);
    map_deinit(&load->bucket_numbers);
    ARRAY_FREE(load->stacks);
    buffer_deinit(&load->scratch);
    free(load->on_series);
    free(load->on_spans);
    free(load->on_hosts);
    free(load->on_coverage);
    free(load->on_samples);
}

/* Appends the SQL for the value of a label. For a missing key indexOf returns 0, and element 0 of
 * an array is the empty string. */
static void append_label(struct buffer *sql, const char *key)
{
    buffer_append_string(sql, "label_values[indexOf(label_keys, ");
    sql_append_literal(sql, key);
    buffer_append_string(sql, ")]");
}

static const char *field_sql(enum field field)
{
    return field == FIELD_PID ? "if(pid < 0, '', toString(pid))" : field_names[field];
}

static void append_field_condition(struct buffer *sql, const struct filter *filter,
                                   enum field field)
{
    const char *before = " AND (";
    ARRAY_EACH (value, filter->values[field]) {
        if (filter_is_prefix(field, *value))
            buffer_printf(sql, "%ssubstring(%s, 1, %zu) = ", before, field_sql(field),
                          strlen(*value));
        else
            buffer_printf(sql, "%s%s = ", before, field_sql(field));
        sql_append_literal(sql, *value);
        before = " OR ";
    }
    buffer_append_string(sql, filter->values[field].count ? ")" : "");
}

static void append_label_condition(struct buffer *sql, const struct filter *filter, const char *key)
{
    buffer_append_string(sql, " AND ");
    append_label(sql, key);
    const char *before = " IN (";
    ARRAY_EACH (label, filter->labels) {
        if (strcmp(label->key, key) != 0)
            continue;
        buffer_append_string(sql, before);
        sql_append_literal(sql, label->value);
        before = ", ";
    }
    buffer_append_string(sql, ")");
}

/* Returns the filter's conditions on fields and labels as SQL for _series or _samples. They must
 * mean the same as filter_accepts and filter_accepts_labels. The caller frees the result. */
static char *series_condition(const struct filter *filter)
{
    struct buffer sql = {0};
    buffer_append_string(&sql, "1");
    for (enum field field = 0; field < FIELD_COUNT; field++)
        append_field_condition(&sql, filter, field);
    ARRAY_EACH (label, filter->labels)
        append_label_condition(&sql, filter, label->key);
    return buffer_take_string(&sql);
}

static bool narrows_only_hosts(const struct filter *filter)
{
    struct filter others = *filter;
    others.values[FIELD_HOST].count = 0;
    return !filter_narrows_series(&others);
}

static char *hosts_condition(struct load *load)
{
    const struct filter *filter = load->common.builder.request->filter;
    struct buffer sql = {0};
    buffer_append_string(&sql, "event = ");
    sql_append_literal(&sql, load->common.builder.profile->event);
    if (narrows_only_hosts(filter)) {
        append_field_condition(&sql, filter, FIELD_HOST);
    } else {
        AUTO_FREE char *series = range_find_series(load->client, filter);
        buffer_printf(&sql, " AND host GLOBAL IN (SELECT DISTINCT host FROM %s AND %s)", series,
                      load->on_series);
    }
    return buffer_take_string(&sql);
}

/* Returns the column that follows COST if any selected row is thinned. It is the sum of what
 * builder_row_variance gives for each of those rows. */
static const char *variance_column(const struct load *load)
{
    if (!load->is_thinned)
        return "";
    return builder_splits_strata(&load->common.builder)
               ? ", sum(if(thinned AND variance = 0, toFloat64(weight) * weight, variance))"
               : ", sum(variance)";
}

static double take_variance(const struct load *load, struct cursor *row)
{
    return load->is_thinned ? row_take_double(row) : 0;
}

static struct cost take_cost(struct cursor *row)
{
    uint64_t count = cursor_u64(row);
    unsigned __int128 weight = (unsigned __int128)cursor_u64(row) << 32;
    weight += cursor_u64(row);
    return (struct cost){MIN(count, (uint64_t)INT64_MAX), (uint64_t)MIN(weight, INT64_MAX)};
}

/* Reads a row of a time, a duration, a range of days, and `rest` more bytes, which go to `columns`.
 * Returns that time bucket, which it adds if it is new, or NULL if the row is incomplete. */
static struct selected_bucket *take_bucket(struct load *load, struct cursor *row, size_t rest,
                                           struct cursor *columns)
{
    struct selected_bucket bucket = {.time = (int64_t)cursor_u64(row)};
    bucket.duration = cursor_u32(row);
    uint32_t first_day = cursor_u32(row), last_day = cursor_u32(row);
    *columns = cursor_split(row, rest);
    if (row->failed)
        return NULL;
    load->first_day = MIN(load->first_day, first_day);
    load->last_day = MAX(load->last_day, last_day);
    uint64_t *number = map_slot(&load->bucket_numbers, MAP_KEY(bucket.time, bucket.duration));
    if (!*number) {
        ARRAY_PUSH(load->common.buckets, bucket);
        *number = load->common.buckets.count;
    }
    return &load->common.buckets.items[*number - 1];
}

static void read_covered_bucket(void *context, struct cursor *row)
{
    struct load *load = context;
    struct cursor columns;
    struct selected_bucket *bucket = take_bucket(load, row, 3 * sizeof(uint64_t) + 1, &columns);
    if (!bucket)
        return;
    bucket->watched_ms = (int64_t)cursor_u64(&columns);
    bucket->first_ms = (int64_t)cursor_u64(&columns);
    bucket->end_ms = (int64_t)cursor_u64(&columns);
    bool has_samples = cursor_u8(&columns);
    if (has_samples && !filter_narrows_series(load->common.builder.request->filter))
        bucket->weight = -1;
}

static void read_sampled_bucket(void *context, struct cursor *row)
{
    struct load *load = context;
    struct cursor columns;
    struct selected_bucket *bucket = take_bucket(load, row, sizeof(double) + 2, &columns);
    if (!bucket)
        return;
    bucket->weight = row_take_double(&columns);
    bucket->is_shared = cursor_u8(&columns);
    load->is_thinned |= cursor_u8(&columns);
}

/* Reads the time buckets of the samples that meet a condition which few of them meet. PREWHERE
 * makes the server read only that condition's columns for all other rows. */
static void select_rare_buckets(struct load *load, const char *rare, const char *condition)
{
    clickhouse_select(load->client, read_sampled_bucket, load,
                      "SELECT time, duration, min(day), max(day), -1., 0, max(%s) FROM _samples "
                      "PREWHERE %s WHERE %s AND %s GROUP BY time, duration",
                      load->thinned, rare, load->on_hosts, condition);
}

/* Completes the list of time buckets from _samples, and finds out whether any row is thinned. The
 * coverage is not enough, because the first release could forward samples and their coverage under
 * different buckets if a rollup had been interrupted.
 *
 * A filter on series needs the weight of every bucket in any case. Without one, it is enough to
 * look for buckets that are wider than the covered ones, or lie before or after them. */
static void select_sampled_buckets(struct load *load)
{
    const struct filter *filter = load->common.builder.request->filter;
    int64_t first = INT64_MAX, last = -INT64_MAX, narrowest = INT64_MAX;
    ARRAY_EACH (bucket, load->common.buckets) {
        first = MIN(first, bucket->time);
        last = MAX(last, bucket->time);
        narrowest = MIN(narrowest, bucket->duration);
    }
    if (filter_narrows_series(filter)) {
        AUTO_FREE char *samples = range_select_samples(filter, first, load->first_day);
        clickhouse_select(load->client, read_sampled_bucket, load,
                          "SELECT time, duration, min(day), max(day), "
                          "sumIf(toFloat64(weight), (%s) AS is_selected), min(is_selected) = 0, "
                          "max(%s AND is_selected) FROM %s AND %s "
                          "GROUP BY time, duration",
                          load->on_series, load->thinned, samples, load->on_hosts);
        return;
    }
    AUTO_FREE char *on_time = range_of_samples(filter, first, load->first_day);
    if (load->common.buckets.count == 0) {
        select_rare_buckets(load, "duration > 0", on_time);
        return;
    }
    AUTO_FREE char *is_wide_or_thinned =
        string_format("%s OR duration > %" PRId64, load->thinned, narrowest);
    select_rare_buckets(load, is_wide_or_thinned, on_time);

    /* The hours let the primary key skip all but the ends of the range. */
    SCOPED_BUFFER is_outside = {0};
    SCOPED_BUFFER at_ends = {0};
    buffer_printf(&is_outside, "time > %" PRId64, last);
    buffer_printf(&at_ends, "%s AND (hour >= %" PRId64, on_time, last / CLICKHOUSE_HOUR_S);
    if (!filter->has_since || filter->since < first) {
        buffer_printf(&is_outside, " OR time < %" PRId64, first);
        buffer_printf(&at_ends, " OR hour <= %" PRId64, first / CLICKHOUSE_HOUR_S);
    }
    buffer_append_byte(&at_ends, ')');
    select_rare_buckets(load, buffer_string(&is_outside), buffer_string(&at_ends));
}

static int compare_buckets(const void *left, const void *right)
{
    const struct selected_bucket *a = left, *b = right;
    return a->time != b->time ? COMPARE(a->time, b->time) : COMPARE(a->duration, b->duration);
}

static void select_buckets(void *context)
{
    struct load *load = context;
    const struct filter *filter = load->common.builder.request->filter;
    load->on_series = series_condition(filter);
    load->on_spans = hosts_condition(load);
    load->on_hosts = string_format("%s%s", load->on_spans,
                                   load->has_voided_attempts ? " AND " IS_NOT_VOIDED : "");
    AUTO_FREE char *on_time = range_of_coverage(filter);
    load->on_coverage = string_format("%s AND %s", load->on_hosts, on_time);
    clickhouse_select(
        load->client, read_covered_bucket, load,
        "SELECT time, duration, min(first_day), max(last_day), max(watched), "
        "minIf(first, last > first), max(last), max(samples) > 0 "
        "FROM (SELECT time, duration, " WATCHED " AS watched, "
        "minIf(first_ms, end_ms > first_ms) AS first, maxIf(end_ms, end_ms > first_ms) AS last, "
        "sum(sampled) AS samples, min(day) AS first_day, max(day) AS last_day "
        "FROM _coverage WHERE %s GROUP BY time, duration, host) "
        "GROUP BY time, duration",
        load->on_coverage);
    select_sampled_buckets(load);
    size_t count = load->common.buckets.count;
    if (count == 0)
        return;
    qsort(load->common.buckets.items, count, sizeof *load->common.buckets.items, compare_buckets);
    int64_t first = load->common.buckets.items[0].time;
    int64_t last = load->common.buckets.items[count - 1].time;
    struct buffer sql = {0};
    buffer_printf(&sql,
                  "%s AND hour BETWEEN %" PRId64 " AND %" PRId64 " AND time BETWEEN %" PRId64
                  " AND %" PRId64,
                  load->on_hosts, first / CLICKHOUSE_HOUR_S, last / CLICKHOUSE_HOUR_S, first, last);
    /* The server tests the condition with the smallest columns first, which should be this one. A
     * condition on `day` would take its place, and make short ranges several times slower. */
    if (filter->has_since)
        buffer_printf(&sql, " AND time + duration > %" PRId64, filter->since);
    load->on_samples = buffer_take_string(&sql);
}

/* The state of read_stacks. One query fetches the location ids of the stacks, and a second fetches
 * the frames of those locations. Each uploads the ids that it needs as the table `given`. */
struct fetch {
    struct load *load;
    /* Maps a stack's id to its index in load->stacks plus one, until that array is sorted. */
    struct map stack_numbers;
    /* The locations of all stacks, each stack leaf first, as indexes into `locations`. */
    ARRAY(uint32_t) stack_locations;
    ARRAY(struct built_location) locations;
    struct map location_numbers; /* Maps a location's id to its index plus one. */
    struct buffer ids;           /* The ids that the next query fetches, as RowBinary. */
    uint64_t digest; /* The sum of the hashes of the stacks' costs and the locations' names. */
    struct buffer module, build_id, file, symbol; /* Scratch space for the strings of one frame. */
};

static void fetch_deinit(struct fetch *fetch)
{
    map_deinit(&fetch->stack_numbers);
    ARRAY_FREE(fetch->stack_locations);
    ARRAY_FREE(fetch->locations);
    map_deinit(&fetch->location_numbers);
    buffer_deinit(&fetch->ids);
    buffer_deinit(&fetch->module);
    buffer_deinit(&fetch->build_id);
    buffer_deinit(&fetch->file);
    buffer_deinit(&fetch->symbol);
}

static void read_stack_cost(void *context, struct cursor *row)
{
    struct fetch *fetch = context;
    uint64_t id = cursor_u64(row);
    struct cost cost = take_cost(row);
    double variance = take_variance(fetch->load, row);
    if (row->failed)
        return;
    ARRAY_PUSH(fetch->load->stacks,
               (struct selected_stack){.id = id, .cost = cost, .variance = variance});
    map_put(&fetch->stack_numbers, MAP_KEY(0, id), fetch->load->stacks.count);
    row_put_64(&fetch->ids, id);
    fetch->digest += hash_word(hash_word(id + cost.count) + cost.weight);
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
    struct selected_stack *stack = &fetch->load->stacks.items[number - 1];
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

/* The views need a name for every frame, so a frame without one is stored as module+0xOFFSET, or as
 * its module, with an empty symbol. This turns such a frame back into its offset. */
static struct frame decode_frame(const char *name, const char *module, bool has_symbol)
{
    if (!has_symbol && strcmp(name, module) == 0)
        return (struct frame){0};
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
    struct cursor languages = cursor_split(row, cursor_varint(row)); /* It may be empty. */
    struct cursor start_lines = cursor_split(row, cursor_varint(row) * sizeof(uint32_t));
    enum code_kind kind = cursor_u8(row);
    uint64_t address = cursor_u64(row);
    uint64_t number = map_get(&fetch->location_numbers, MAP_KEY(0, cursor_u64(row)));
    if (row->failed || !number)
        return;

    /* The bytes from the functions up to the languages have all that late debuginfo changes. */
    fetch->digest += map_key_of_bytes(names.at, (size_t)(languages.at - names.at)).low;
    struct builder *builder = &fetch->load->common.builder;
    struct module module = {kind, row_text(module_name, &fetch->module),
                            row_text(build_id, &fetch->build_id)};
    count = MIN(count, BUILDER_MAX_LOCATION_FRAMES);
    for (uint64_t level = 0; level < count; level++) {
        const char *name = row_text(row_take_text(&names), &fetch->load->scratch);
        struct cursor symbol = row_take_text(&symbols);
        struct frame frame = decode_frame(name, module.name, symbol.left > 0);
        uint8_t language = cursor_u8(&languages);
        frame.language = language < LANGUAGE_COUNT ? language : LANGUAGE_NONE;
        if (frame.language && symbol.left > 0 &&
            strcmp(row_text(symbol, &fetch->symbol), name) != 0)
            frame.symbol = buffer_string(&fetch->symbol);
        /* The builder tells a runtime's functions apart by their files too. */
        if (builder_needs_lines(builder) || frame.language || code_kind_has(kind, CODE_IS_RUNTIME))
            frame.file = row_text(row_take_text(&files), &fetch->file);
        builder_add_frame(builder, &fetch->locations.items[number - 1],
                          builder_function(builder, &module, &frame), level + 1 < count);
        if (builder_needs_lines(builder)) {
            frame.line = cursor_u32(&lines);
            frame.start_line = cursor_u32(&start_lines);
            builder_set_line(builder, &module, address, &frame);
        }
    }
}

/* A stack or a location can be missing if a shard lost its disk, or if its day is being dropped. It
 * gets a placeholder frame, so that its samples still count. No real location has the id 0. */
static void replace_missing(struct fetch *fetch)
{
    ARRAY_EACH (stack, fetch->load->stacks) {
        if (stack->depth > 0)
            continue;
        stack->first_location = fetch->stack_locations.count;
        stack->depth = 1;
        stack->ending = ENDING_BAD_DATA;
        add_location(fetch, 0);
    }
    ARRAY_EACH (location, fetch->locations)
        if (location->depth == 0)
            builder_add_absent_frame(&fetch->load->common.builder, location);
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

/* Orders stacks so that neighbours share the most outer frames, and so the most call tree nodes. */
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

static void fetch_given(struct fetch *fetch, const char *sql, clickhouse_row_reader *read_row)
{
    struct clickhouse_request request = {sql, .given_rows = &fetch->ids,
                                         .given_columns = "id UInt64", .read_row = read_row,
                                         .context = fetch};
    clickhouse_run(fetch->load->client, &request);
    fetch->ids.size = 0;
}

static void read_stacks(void *context)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    SCOPED(fetch) fetch = {.load = load};
    clickhouse_select(load->client, read_stack_cost, &fetch,
                      "SELECT stack_id, " COST "%s FROM _samples WHERE %s AND %s GROUP BY stack_id",
                      variance_column(load), load->on_samples, load->on_series);
    if (load->stacks.count == 0)
        return;
    AUTO_FREE char *sql = string_format("SELECT id, ending, locations FROM _stacks WHERE day "
                                        "BETWEEN %u AND %u AND id IN (SELECT id FROM given)",
                                        load->first_day, load->last_day);
    fetch_given(&fetch, sql, read_stack);

    MAP_EACH (entry, &fetch.location_numbers)
        row_put_64(&fetch.ids, entry->key.low);
    AUTO_FREE char *locations_sql = string_format(
        "SELECT argMax((module, build_id, functions, symbols, files, lines, %s, kind, address), "
        "version), id FROM _locations WHERE id IN (SELECT id FROM given) GROUP BY id",
        load->has_schema_2 ? "languages, start_lines" : "emptyArrayUInt8(), emptyArrayUInt32()");
    fetch_given(&fetch, locations_sql, read_location);
    if (load->client->failed)
        return;
    replace_missing(&fetch);
    const struct filter *filter = builder->request->filter;
    if (filter_fixes_samples(filter)) {
        filter->snapshot->selection =
            map_key_of_string(load->on_samples).low + map_key_of_string(load->on_series).high;
        filter->snapshot->digest = fetch.digest;
    }

    qsort_r(load->stacks.items, load->stacks.count, sizeof *load->stacks.items, compare_stacks,
            &fetch);
    ARRAY_EACH (stack, load->stacks) {
        uint32_t level = stack > load->stacks.items ? count_shared(&fetch, stack - 1, stack) : 0;
        builder_begin_stack(builder, level);
        for (; level < stack->depth; level++)
            builder_push(builder, &fetch.locations.items[location_at(&fetch, stack, level)]);
        stack->built = builder_end_stack(builder, stack->ending, stack->cost);
        if (load->is_thinned)
            builder_add_stack_variance(builder, stack->built, stack->variance);
    }
}

/* Appends the SQL for a group's name, which must equal what grouping_name returns. */
static void append_group_name(struct buffer *sql, const struct grouping *grouping)
{
    bool has_several = grouping->keys.count > 1;
    buffer_append_string(sql, has_several ? "concat(" : "");
    ARRAY_EACH (key, grouping->keys) {
        buffer_append_string(sql, key == grouping->keys.items ? "" : ", '\\xff', ");
        if (key->label)
            append_label(sql, key->label);
        else
            buffer_append_string(sql, key->field == FIELD_COUNT ? "exe" : field_sql(key->field));
    }
    buffer_append_string(sql, has_several ? ")" : grouping->keys.count ? "" : "''");
}

/* Does what row_text does, but leaves the separators between the values as they are. */
static const char *group_name_text(struct cursor name, struct buffer *scratch)
{
    scratch->size = 0;
    for (const uint8_t *end; name.left && (end = memchr(name.at, *GROUP_SEPARATOR, name.left));) {
        struct cursor value = cursor_split(&name, (size_t)(end - name.at));
        text_append_utf8(scratch, value.at, value.left);
        buffer_append_byte(scratch, cursor_u8(&name));
    }
    text_append_utf8(scratch, name.at, name.left);
    return buffer_string(scratch);
}

/* Reads a row of the second pass over the samples. It has the name of a group, the start of a time
 * step, the stack's call tree node plus one, and a cost. The node column is 0 for a stack that
 * arrived after the first pass, and the samples of such a stack are left out. */
static void read_group_cost(void *context, struct cursor *row)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    struct cursor name = row_take_text(row);
    int64_t time = (int64_t)cursor_u64(row);
    uint32_t stack = cursor_u32(row);
    struct cost cost = take_cost(row);
    double variance = take_variance(load, row);
    if (row->failed || stack == 0)
        return;
    uint32_t group = builder->request->time_steps
                         ? profile_group_at(builder->profile, time)
                         : builder_group(builder, group_name_text(name, &load->scratch));
    if (group >= builder->profile->groups.count || stack > builder->profile->nodes.count)
        return;
    builder_add_cost(builder, group, stack - 1, cost);
    if (load->is_thinned)
        builder_add_variance(builder, group, stack - 1, variance);
}

static void read_group_costs(void *context)
{
    struct load *load = context;
    const struct builder *builder = &load->common.builder;
    bool has_stacks = builder_needs_stacks(builder);
    if (has_stacks && load->stacks.count == 0)
        return;
    SCOPED_BUFFER sql = {0};
    buffer_append_string(&sql, "SELECT ");
    if (builder_is_by_program(builder))
        buffer_append_string(&sql, "arrayStringConcat([host, toString(container != ''), comm, "
                                   "exe], '" PROGRAM_SEPARATOR "')");
    else
        append_group_name(&sql, &builder->grouping);
    if (builder->request->time_steps)
        buffer_printf(&sql, " AS group_name, toInt64(time - (time - (%" PRId64 ")) %% %" PRId64 ")",
                      builder->profile->groups.items[0].time, builder->profile->step_s);
    else
        buffer_append_string(&sql, " AS group_name, toInt64(0)");
    buffer_printf(&sql,
                  " AS step, %s AS stack, " COST "%s FROM _samples %s WHERE %s AND %s "
                  "GROUP BY group_name, step, stack",
                  has_stacks ? "built" : "toUInt32(1)", variance_column(load),
                  has_stacks ? "ANY LEFT JOIN given USING (stack_id)" : "", load->on_samples,
                  load->on_series);
    SCOPED_BUFFER numbers = {0};
    ARRAY_EACH (stack, load->stacks) {
        row_put_64(&numbers, stack->id);
        row_put_32(&numbers, stack->built + 1);
    }
    struct clickhouse_request request = {buffer_string(&sql),
                                         .given_rows = has_stacks ? &numbers : NULL,
                                         .given_columns = "stack_id UInt64, built UInt32",
                                         .read_row = read_group_cost, .context = load};
    clickhouse_run(load->client, &request);
}

static void read_surplus(void *context, struct cursor *row)
{
    struct profile *profile = context;
    profile->surplus_samples = cursor_u64(row);
}

static void read_overlaps(void *context)
{
    struct load *load = context;
    struct interval range = profile_load_range(&load->common);
    clickhouse_select(load->client, read_surplus, load->common.builder.profile,
                      "SELECT sum(count) FROM _losses WHERE time >= %" PRId64 " AND time < %" PRId64
                      " AND reason = '" LOSS_SAMPLED_TWICE "' AND %s",
                      range.start_ms / 1000, range.end_ms / 1000, load->on_hosts);
}

static void read_span(void *context, struct cursor *row)
{
    struct load *load = context;
    SCOPED_BUFFER host = {0};
    struct span span = {.host = row_text(row_take_text(row), &host)};
    span.labels = row_text(row_take_text(row), &load->scratch);
    span.is_of_process = cursor_u8(row);
    span.interval.start_ms = (int64_t)cursor_u64(row);
    span.interval.end_ms = (int64_t)cursor_u64(row);
    if (!row->failed)
        sampled_time_add(&load->common.time, &load->common.builder, &span);
}

static void read_spans(void *context)
{
    struct load *load = context;
    struct interval range = profile_load_range(&load->common);
    if (load->has_schema_2)
        clickhouse_select(load->client, read_span, load,
                          "SELECT host, labels, is_of_process, start_ms, max(end_ms) FROM _spans "
                          "WHERE is_of_process <= %d AND end_ms > %" PRId64
                          " AND start_ms < %" PRId64
                          " AND %s GROUP BY host, labels, is_of_process, start_ms",
                          sampled_time_needs_labels(load->common.builder.request), range.start_ms,
                          range.end_ms, load->on_spans);
}

static void read_host_time(void *context, struct cursor *row)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    const char *host = row_text(row_take_text(row), &load->scratch);
    int64_t start = (int64_t)cursor_u64(row);
    int64_t end = (int64_t)cursor_u64(row);
    int64_t watched_ms = (int64_t)cursor_u64(row);
    if (!row->failed && names_has(&builder->profile->group_names, host))
        profile_load_add_host_time(&load->common, builder_group(builder, host), start, end - start,
                                   watched_ms);
}

/* Reads how long each host was sampled. The server adds up a host's time buckets into one interval,
 * to avoid sending millions of rows. */
static void read_host_times(void *context)
{
    struct load *load = context;
    clickhouse_select(load->client, read_host_time, load,
                      "SELECT host, min(time), max(time + duration), sum(watched) "
                      "FROM (SELECT host, time, duration, " WATCHED " AS watched "
                      "FROM _coverage WHERE %s GROUP BY time, duration, host) GROUP BY host",
                      load->on_coverage);
    if (host_edges_are_needed(load->common.builder.request))
        clickhouse_read_host_edges(load->client, &load->common, load->on_samples, load->on_series);
}

void clickhouse_load_profile(struct clickhouse *client, struct database_traits traits,
                             const struct profile_request *request, struct profile *profile)
{
    static const struct load_steps steps = {select_buckets,  read_stacks,   read_group_costs,
                                            read_host_times, read_overlaps, read_spans};
    SCOPED(load)
    load = {.common.builder = {request, profile},
            .client = client,
            .has_voided_attempts = traits.has_voided_attempts,
            .has_schema_2 = traits.has_schema_2,
            .thinned = traits.has_schema_2 ? "thinned" : "0",
            .first_day = UINT32_MAX};
    profile_load_run(&load.common, &steps, &load);
}
