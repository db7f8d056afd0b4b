/* ClickHouse's tables are partitioned by day, and expire a whole day at a time. Each day must
 * therefore have its own copy of the series, stacks and locations that its samples use. A cache
 * remembers which of them have been sent for which day. A cache miss only sends a row again, which
 * is harmless.
 *
 * In ClickHouse the id of a location or of a stack is a hash of its contents, so that all
 * collectors give equal stacks the same id. These ids are stored, so the bytes that are hashed must
 * never change. The files in schema/clickhouse/ describe the tables. */
#include "collector/clickhouse/forward/insert_batch.h"

#include <jansson.h>
#include <xxhash.h>

#include "collector/clickhouse/client/row_binary.h"
#include "collector/clickhouse/client/tables.h"
#include "collector/model/event.h"
#include "shared/base/clock.h"

#define MAX_BATCH_BYTES (48 * MIB)
#define SENT_CACHE_BYTES (48 * MIB) /* Holds two million entries. */
#define SERIES_COLUMNS                                                                       \
    "event, host, labels, label_keys, label_values, cgroup, service, container, exe, comm, " \
    "thread, pid, state"

enum {
    MAX_DAYS = 32, /* Newer servers refuse an insert into more than 100 partitions. */
    /* This limit on locations that are resent with new names leaves most of a batch for samples. */
    MAX_RENAMED_LOCATIONS = 50000,
    FEW_BINARIES = 5000,
    PAUSE_PER_BINARY_MS = 1,
    LAST_SEEN = 2, /* Its index among the integers of a RECORD_HOST or a RECORD_RUNTIME. */
};

/* Of several rows for one location, ClickHouse uses the one with the highest `version`. That column
 * has these bits above a time in milliseconds, so better names win over newer ones. */
enum {
    QUALITY_LOOKED_UP = 1,
    QUALITY_NAMED = 2,
    QUALITY_HAS_LINE = 4,
    QUALITY_HAS_LANGUAGE = 8,
    QUALITY_HAS_START_LINE = 16,
    QUALITY_SHIFT = 48,
};

const char *const insert_tables[INSERT_TABLE_COUNT] = {
    [INSERT_LOCATIONS] = ("_locations (day, id, version, kind, module, build_id, address, "
                          "functions, symbols, files, lines, languages, start_lines)"),
    [INSERT_STACKS] = "_stacks (day, id, method, ending, locations)",
    [INSERT_SERIES] = ("_series (day, " SERIES_COLUMNS ")"),
    [INSERT_EVENTS] = "_events (day, event, unit, aggregation)",
    [INSERT_BINARIES] = ("_binaries (store, version, build_id, name, state, origin, last_error, "
                         "path, other_paths, bytes, day)"),
    [INSERT_HOSTS] =
        ("_hosts (store, version, host, arch, kernel, cpu_model, agent_version, "
         "distribution, cpus, imported, last_seen, clock_skew_ms, sampled, lost, running_seen)"),
    [INSERT_RUNTIMES] = ("_runtimes (store, revision, host, name, version, path, problem, samples, "
                         "unread, last_seen, since)"),
    [INSERT_SPANS] = "_spans (day, event, is_of_process, host, labels, start_ms, end_ms)",
    [INSERT_COVERAGE] = ("_coverage (day, attempt, time, event, host, store, duration, hz, "
                         "watched_ms, first_ms, end_ms, sampled)"),
    [INSERT_LOSSES] = "_losses (day, attempt, time, event, host, reason, count)",
    [INSERT_SAMPLES] = ("_samples (day, attempt, hour, time, duration, " SERIES_COLUMNS
                        ", stack_id, count, weight, thinned, variance)"),
};

void insert_batch_init(struct insert_batch *batch, struct wire_uuid store_uuid)
{
    struct cursor uuid = cursor_over(store_uuid.bytes, sizeof store_uuid.bytes);
    *batch = (struct insert_batch){.store_id = cursor_u64(&uuid) >> 1 | 1};
    id_cache_init(&batch->sent, SENT_CACHE_BYTES);
}

void insert_batch_deinit(struct insert_batch *batch)
{
    for (size_t i = 0; i < INSERT_TABLE_COUNT; i++)
        buffer_deinit(&batch->rows[i]);
    ARRAY_FREE(batch->done.names);
    id_cache_deinit(&batch->sent);
    map_deinit(&batch->series);
    buffer_deinit(&batch->series_columns);
    for (size_t i = 0; i < COUNT_OF(batch->frame_arrays); i++)
        buffer_deinit(&batch->frame_arrays[i]);
}

void insert_batch_forget(struct insert_batch *batch)
{
    id_cache_clear(&batch->sent);
    batch->binaries_due_ms = 0;
}

size_t insert_batch_bytes(const struct insert_batch *batch)
{
    size_t bytes = 0;
    for (size_t i = 0; i < INSERT_TABLE_COUNT; i++)
        bytes += batch->rows[i].size;
    return bytes;
}

uint32_t insert_day_of(int64_t time)
{
    return (uint32_t)(MAX(time, 0) / CLICKHOUSE_DAY_S);
}

/* Returns the key in the `sent` cache for the store's row with this id, on one day. */
static struct map_key sent_key(enum insert_table table, int64_t id, uint32_t day)
{
    uint64_t words[] = {(uint64_t)table << 32 | day, (uint64_t)id};
    return map_key_of_bytes(words, sizeof words);
}

/* Hashes the bytes from `start` on into a ClickHouse id. The id is never 0, and has 63 bits so that
 * clients with only signed integers can hold it. */
static uint64_t content_id(const struct buffer *rows, size_t start)
{
    uint64_t id = XXH3_64bits(rows->data + start, rows->size - start) >> 1;
    return id ? id : 1;
}

/* Appends a row for _locations. Returns its ClickHouse id, or 0 if there is no such location. */
static uint64_t put_location(struct insert_batch *batch, int64_t location_id, uint32_t day)
{
    struct stored_location location;
    if (!unsent_find_location(batch->reader, location_id, &location))
        return 0;
    uint64_t quality = location.was_looked_up ? QUALITY_LOOKED_UP : 0;
    struct buffer *arrays = batch->frame_arrays;
    size_t frame_count = 0;
    for (struct frame frame; unsent_next_frame(batch->reader, &frame); frame_count++) {
        row_put_text(&arrays[0], frame.function);
        row_put_text(&arrays[1], frame.symbol);
        row_put_text(&arrays[2], frame.file);
        row_put_32(&arrays[3], frame.line);
        row_put_8(&arrays[4], frame.language);
        row_put_32(&arrays[5], frame.start_line);
        quality |= (*frame.symbol ? QUALITY_NAMED : 0) | (frame.line ? QUALITY_HAS_LINE : 0) |
                   (frame.language ? QUALITY_HAS_LANGUAGE : 0) |
                   (frame.start_line ? QUALITY_HAS_START_LINE : 0);
    }

    /* The end of the buffer serves as scratch space for the bytes that the id is hashed from. */
    struct buffer *out = &batch->rows[INSERT_LOCATIONS];
    size_t start = out->size;
    row_put_8(out, location.kind);
    row_put_text(out, location.binary_id);
    row_put_64(out, location.offset);
    row_put_8(out, location.is_return);
    if (location.fingerprint) /* Without one, a location keeps the id that release 0.1.0 gave it. */
        row_put_64(out, location.fingerprint);
    uint64_t id = content_id(out, start);
    out->size = start;

    row_put_32(out, day);
    row_put_64(out, id);
    row_put_64(out, quality << QUALITY_SHIFT | batch->now_ms);
    row_put_8(out, location.kind);
    row_put_text(out, location.module);
    row_put_text(out, code_kind_has(location.kind, CODE_HAS_BUILD_ID) ? location.binary_id : "");
    row_put_64(out, code_kind_has(location.kind, CODE_IS_NAMED) ? 0 : location.offset);
    for (size_t i = 0; i < COUNT_OF(batch->frame_arrays); i++) {
        buffer_append_varint(out, frame_count);
        buffer_append(out, arrays[i].data, arrays[i].size);
        arrays[i].size = 0;
    }
    return id;
}

/* Returns the location's ClickHouse id. Appends a row for the location to the batch if it has new
 * names, or has not been sent for that day. */
static uint64_t add_location(struct insert_batch *batch, int64_t location_id, uint32_t day,
                             bool is_renamed)
{
    struct map_key key = sent_key(INSERT_LOCATIONS, location_id, day);
    uint64_t sent_id = (uint64_t)id_cache_get(&batch->sent, key);
    if (sent_id && !is_renamed)
        return sent_id;
    uint64_t id = put_location(batch, location_id, day);
    if (!sent_id)
        id_cache_put(&batch->sent, key, (int64_t)id);
    return id;
}

static void add_renamed_locations(struct insert_batch *batch)
{
    const int64_t *ids;
    size_t count = unsent_list_renamed(batch->reader, MAX_RENAMED_LOCATIONS, &ids, &batch->done);
    for (size_t i = 0; i < count; i++)
        add_location(batch, ids[i], insert_day_of((int64_t)batch->now_ms / 1000), true);
    batch->is_full |= count == MAX_RENAMED_LOCATIONS;
}

/* Returns the stack's ClickHouse id. Appends rows for the stack and its locations to the batch,
 * unless they have been sent for that day. */
static uint64_t add_stack(struct insert_batch *batch, int64_t stack_id, uint32_t day)
{
    struct map_key key = sent_key(INSERT_STACKS, stack_id, day);
    uint64_t id = (uint64_t)id_cache_get(&batch->sent, key);
    struct stored_stack stack;
    if (id || !unsent_find_stack(batch->reader, stack_id, &stack))
        return id;

    struct buffer *out = &batch->rows[INSERT_STACKS];
    row_put_32(out, day);
    row_put_64(out, 0); /* The id is a hash of the rest of the row, and is filled in below. */
    size_t start = out->size;
    row_put_8(out, stack.method);
    row_put_8(out, stack.ending);
    buffer_append_varint(out, stack.depth);
    for (size_t i = 0; i < stack.depth; i++)
        row_put_64(out, add_location(batch, (int64_t)stack.location_ids[i], day, false));
    id = content_id(out, start);
    uint64_t encoded_id = htole64(id);
    memcpy(out->data + start - sizeof encoded_id, &encoded_id, sizeof encoded_id);
    id_cache_put(&batch->sent, key, (int64_t)id);
    return id;
}

/* Appends three columns: the labels as JSON, the array of their keys, and that of their values. */
static void put_labels(struct buffer *out, const char *text)
{
    json_auto_t *labels = json_loads(text, 0, NULL);
    const char *key;
    const json_t *value;
    row_put_text(out, text);
    buffer_append_varint(out, json_object_size(labels));
    json_object_foreach(labels, key, value) row_put_text(out, key);
    buffer_append_varint(out, json_object_size(labels));
    json_object_foreach(labels, key, value) row_put_text(out, json_string_value(value) ?: "");
}

static void put_series(struct buffer *out, struct stored_series series)
{
    row_put_text(out, series.event);
    row_put_text(out, series.host);
    put_labels(out, series.process.labels);
    row_put_text(out, series.process.cgroup);
    row_put_text(out, series.process.service);
    row_put_text(out, series.process.container);
    row_put_text(out, series.process.exe);
    row_put_text(out, series.process.comm);
    row_put_text(out, series.thread.name);
    row_put_64(out, (uint64_t)series.pid);
    row_put_text(out, series.thread.state);
}

/* Returns the encoded SERIES_COLUMNS of a series, which are valid until the next call. Adds a row
 * for _series unless one has been sent for that day. */
static struct cursor add_series(struct insert_batch *batch, int64_t id, uint32_t day)
{
    struct buffer *all = &batch->series_columns;
    uint64_t *range = map_slot(&batch->series, MAP_KEY(id, 0));
    if (!*range) {
        size_t start = all->size;
        put_series(all, unsent_find_series(batch->reader, id));
        *range = (uint64_t)start << 32 | (all->size - start);
    }
    struct cursor columns = cursor_over(all->data + (*range >> 32), (uint32_t)*range);
    struct map_key key = sent_key(INSERT_SERIES, id, day);
    if (!id_cache_get(&batch->sent, key)) {
        row_put_32(&batch->rows[INSERT_SERIES], day);
        buffer_append(&batch->rows[INSERT_SERIES], columns.at, columns.left);
        id_cache_put(&batch->sent, key, 1);
    }
    return columns;
}

static void add_samples(struct insert_batch *batch, const struct unsent_block *block, uint32_t day)
{
    struct buffer *out = &batch->rows[INSERT_SAMPLES];
    struct cursor series = {0};
    ARRAY_EACH (row, block->content->rows) {
        if (!series.at || row->series_id != row[-1].series_id)
            series = add_series(batch, (int64_t)row->series_id, day);
        row_put_32(out, day);
        row_put_64(out, batch->attempt);
        row_put_64(out, (uint64_t)(block->time / CLICKHOUSE_HOUR_S));
        row_put_64(out, (uint64_t)block->time);
        row_put_32(out, (uint64_t)block->duration_s);
        buffer_append(out, series.at, series.left);
        row_put_64(out, add_stack(batch, (int64_t)row->stack_id, day));
        row_put_64(out, row->count);
        row_put_64(out, row->weight);
        row_put_8(out, row->is_thinned);
        row_put_double(out, row->variance);
    }
}

/* Appends a row for _events, unless one has been sent for that day. */
static void add_event(struct insert_batch *batch, const char *name, uint32_t day)
{
    struct map_key key =
        sent_key(INSERT_EVENTS, (int64_t)map_key_of_bytes(name, strlen(name)).low, day);
    if (id_cache_get(&batch->sent, key))
        return;
    id_cache_put(&batch->sent, key, 1);
    struct event_type type = event_type_of(name);
    struct buffer *out = &batch->rows[INSERT_EVENTS];
    row_put_32(out, day);
    row_put_text(out, name);
    row_put_text(out, event_unit_name(type.unit));
    row_put_text(out, type.aggregation == EVENT_GAUGE ? "gauge" : "sum");
}

/* Puts the day in `days`, and returns whether that set is now too large for one insert. */
static bool has_too_many_days(struct map *days, uint32_t day)
{
    map_put(days, MAP_KEY(day, 0), 1);
    return days->count > MAX_DAYS;
}

/* Starts a row of _coverage or _losses with the columns that both have, and returns its buffer. */
static struct buffer *start_row(struct insert_batch *batch, enum insert_table table,
                                const struct unsent_block *block, uint32_t day)
{
    add_event(batch, block->event, day);
    struct buffer *out = &batch->rows[table];
    row_put_32(out, day);
    row_put_64(out, batch->attempt);
    row_put_64(out, (uint64_t)block->time);
    row_put_text(out, block->event);
    row_put_text(out, block->host);
    return out;
}

/* Appends the block's rows for _coverage (when its host was sampling) and _losses. */
static void add_coverage(struct insert_batch *batch, const struct unsent_block *block, uint32_t day)
{
    const char *reason;
    json_t *count;
    json_object_foreach(block->content->losses, reason, count)
    {
        struct buffer *out = start_row(batch, INSERT_LOSSES, block, day);
        row_put_text(out, reason);
        row_put_64(out, (uint64_t)json_integer_value(count));
    }
    if (!block->content->has_coverage)
        return;
    const struct block_coverage *coverage = &block->content->coverage;
    struct buffer *out = start_row(batch, INSERT_COVERAGE, block, day);
    row_put_64(out, batch->store_id);
    row_put_32(out, (uint64_t)block->duration_s);
    row_put_32(out, (uint64_t)coverage->hz);
    row_put_64(out, (uint64_t)coverage->watched_ms);
    row_put_64(out, (uint64_t)coverage->first_ms);
    row_put_64(out, (uint64_t)coverage->end_ms);
    row_put_64(out, coverage->sampled);
}

static void add_blocks(struct insert_batch *batch)
{
    SCOPED(map) days = {0};
    for (struct unsent_block block; unsent_next_block(batch->reader, &block);) {
        uint32_t day = insert_day_of(block.ages_from);
        if (insert_batch_bytes(batch) >= MAX_BATCH_BYTES || has_too_many_days(&days, day)) {
            batch->is_full = true;
            return;
        }
        add_samples(batch, &block, day);
        add_coverage(batch, &block, day);
        batch->done.last_block = block.content->id;
    }
}

/* Appends the spans that changed with the batch's blocks, which are those after last_block. */
static void add_spans(struct insert_batch *batch, int64_t last_block)
{
    struct buffer *out = &batch->rows[INSERT_SPANS];
    for (struct stored_span span;
         unsent_next_span(batch->reader, last_block, batch->done.last_block, &span);) {
        row_put_32(out, insert_day_of((int64_t)batch->now_ms / 1000));
        row_put_text(out, span.event);
        row_put_8(out, span.is_of_process);
        row_put_text(out, span.host);
        row_put_text(out, span.labels);
        row_put_64(out, (uint64_t)span.interval.start_ms);
        row_put_64(out, (uint64_t)span.interval.end_ms);
    }
}

/* Appends a row for each record of a kind that has changed since it was last sent. Returns how many
 * such records the store has. */
static size_t add_changed_records(struct insert_batch *batch, enum record_kind kind,
                                  enum insert_table table)
{
    SCOPED_BUFFER columns = {0};
    size_t count = 0;
    for (struct stored_record row; unsent_next_record(batch->reader, kind, &row); count++) {
        if (kind != RECORD_BINARY && (int64_t)row.integers[LAST_SEEN] < batch->host_cutoff)
            continue;
        columns.size = 0;
        for (int i = 0; i < row.text_count; i++)
            row_put_text(&columns, row.texts[i]);
        for (int i = 0; i < row.integer_count; i++)
            row_put_64(&columns, row.integers[i]);
        if (kind == RECORD_BINARY)
            row_put_64(&columns, insert_day_of((int64_t)batch->now_ms / 1000));

        struct map_key key = sent_key(table, row.id, 0);
        int64_t sent_hash = id_cache_get(&batch->sent, key);
        int64_t hash = (int64_t)(map_key_of_bytes(columns.data, columns.size).low | 1);
        if (sent_hash == hash)
            continue;
        if (sent_hash)
            id_cache_remove(&batch->sent, key, sent_hash);
        id_cache_put(&batch->sent, key, hash);
        row_put_64(&batch->rows[table], batch->store_id);
        row_put_64(&batch->rows[table], batch->now_ms);
        buffer_append(&batch->rows[table], columns.data, columns.size);
    }
    return count;
}

/* Finding the binaries that have changed takes a look at all of them. If they are many, the next
 * look is put off in proportion, so that its cost for each second stays level. */
static void add_changed_binaries(struct insert_batch *batch)
{
    if (clock_monotonic_ms() < batch->binaries_due_ms)
        return;
    size_t count = add_changed_records(batch, RECORD_BINARY, INSERT_BINARIES);
    if (count > FEW_BINARIES)
        batch->binaries_due_ms = clock_monotonic_ms() + (int64_t)count * PAUSE_PER_BINARY_MS;
}

void insert_batch_fill(struct insert_batch *batch, struct unsent_reader *reader, int64_t last_block,
                       uint64_t attempt)
{
    for (size_t i = 0; i < INSERT_TABLE_COUNT; i++)
        batch->rows[i].size = 0;
    map_clear(&batch->series);
    batch->series_columns.size = 0;
    batch->done.kind = FORWARDING_DONE;
    batch->done.last_block = last_block;
    batch->done.names.count = 0;
    batch->is_full = false;
    batch->reader = reader;
    batch->attempt = attempt;
    /* now_ms is the `version` column of the rows, so it must rise even if the clock goes back. */
    batch->now_ms = MAX((uint64_t)clock_wall_ms(), batch->now_ms + 1);

    add_renamed_locations(batch);
    add_blocks(batch);
    if (batch->done.last_block > last_block)
        add_spans(batch, last_block);
    add_changed_records(batch, RECORD_HOST, INSERT_HOSTS);
    add_changed_records(batch, RECORD_RUNTIME, INSERT_RUNTIMES);
    add_changed_binaries(batch);
}
