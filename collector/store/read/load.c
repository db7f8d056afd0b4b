/* The steps of collector/profile/load.h for SQLite.
 *
 * SQL costs too much for each row, so reports unpack the chunks of samples themselves, and add them
 * up in an array indexed by stack id. When a request selects everything, the summary's sums replace
 * that scan, unless the store has ever been thinned. Each block lists its series, so one without a
 * selected series is not unpacked. */
#include "collector/store/read/load.h"

#include "collector/profile/load.h"
#include "collector/store/read/series_filter.h"
#include "collector/store/read/snapshot.h"
#include "collector/store/read/stack_reader.h"
#include "collector/store/sqlite/change_log.h"
#include "collector/store/sqlite/stack_tree.h"

#define BLOCKS_SQL                                                               \
    "SELECT host_id, id, chunks, watched_ms, thinned_by, count, weight, series," \
    " first_ms, end_ms FROM _blocks WHERE bucket_id = ? AND event_id = ?"

enum {
    HOST_COLUMN,
    ID_COLUMN,
    CHUNKS_COLUMN,
    WATCHED_COLUMN,
    THINNED_BY_COLUMN,
    COUNT_COLUMN,
    WEIGHT_COLUMN,
    SERIES_COLUMN,
    FIRST_MS_COLUMN,
    END_MS_COLUMN,
};

enum {
    PREFETCH_DISTANCE = 16,
};

struct load {
    struct profile_load common;
    struct db *db;
    int64_t event_id;
    int64_t last_block; /* Blocks with higher ids are newer than the filter's snapshot. */
    /* Unless it has all hosts, `hosts` maps the id of each selected one to SERIES_FIRST_GROUP, plus
     * its group if the profile is grouped by host. */
    bool has_all_hosts;
    struct map hosts;
    /* At most half of the hosts are selected, so looking each one up is faster than a scan. */
    bool has_few_hosts;
    /* Every series of a selected host is selected, and is in that host's group. */
    bool has_whole_hosts;
    struct series_filter series;

    struct id_array sums; /* Holds a struct stack_sum for each stack id. */
    /* The sums are scattered over memory, so most additions would miss the CPU's cache. Each sum is
     * therefore prefetched, and its addition waits in this ring until its slot is needed again. */
    struct addition {
        struct stack_sum *sum;
        struct cost cost;
    } additions[PREFETCH_DISTANCE];
    size_t addition_count;
};

static void load_deinit(struct load *load)
{
    profile_load_deinit(&load->common);
    series_filter_deinit(&load->series);
    map_deinit(&load->hosts);
    id_array_deinit(&load->sums);
}

/* Iterates over the selected hosts' blocks of one time bucket. */
struct bucket_blocks {
    const struct load *load;
    int64_t bucket_id;
    sqlite3_stmt *row;
    struct map_entry *host; /* The host that is being read, if load->has_few_hosts. */
    uint32_t group;         /* The block's host's value in load->hosts. */
};

static struct bucket_blocks bucket_blocks_start(const struct load *load, int64_t bucket_id)
{
    struct bucket_blocks blocks = {load, bucket_id};
    if (!load->has_few_hosts)
        blocks.row = DB_QUERY(load->db, BLOCKS_SQL, DB_INT(bucket_id), DB_INT(load->event_id));
    return blocks;
}

static bool bucket_blocks_next(struct bucket_blocks *blocks)
{
    const struct load *load = blocks->load;
    for (;;) {
        while (blocks->row && db_step(load->db, blocks->row)) {
            struct map_key host = MAP_KEY(0, db_int(blocks->row, HOST_COLUMN));
            blocks->group =
                load->has_all_hosts ? SERIES_FIRST_GROUP : (uint32_t)map_get(&load->hosts, host);
            if (blocks->group && db_int(blocks->row, ID_COLUMN) <= load->last_block)
                return true;
        }
        blocks->host = load->has_few_hosts ? map_next(&load->hosts, blocks->host) : NULL;
        if (!blocks->host)
            return false;
        blocks->row = DB_QUERY(load->db, BLOCKS_SQL " AND host_id = ?", DB_INT(blocks->bucket_id),
                               DB_INT(load->event_id), DB_INT(blocks->host->key.low));
    }
}

/* Returns what series_filter_get gives for one of the block's selected series, if it has any. */
static uint32_t find_selected_series(struct load *load, sqlite3_stmt *block)
{
    struct cursor series = db_blob(block, SERIES_COLUMN);
    for (uint64_t id = 0; block_next_series(&series, &id);)
        if (series_filter_get(&load->series, id) != SERIES_REJECTED)
            return series_filter_get(&load->series, id);
    return SERIES_REJECTED;
}

/* Selects these hosts, and takes over the map. */
static void set_hosts(struct load *load, struct map hosts)
{
    map_deinit(&load->hosts);
    load->hosts = hosts;
    load->has_all_hosts = false;
    load->has_few_hosts =
        hosts.count * 2 <= (size_t)DB_RUN(load->db, "SELECT count(*) FROM _hosts");
}

/* A host that has never had a sample is left out. */
static void select_hosts_by_name(struct load *load, const struct filter *filter)
{
    struct map hosts = {0};
    sqlite3_stmt *host = DB_QUERY(load->db, "SELECT name, id FROM _hosts h WHERE EXISTS (SELECT 1 "
                                            "FROM _workloads WHERE host_id = h.id)");
    while (db_step(load->db, host))
        if (filter_accepts(filter, FIELD_HOST, db_text(host, 0)))
            map_put(&hosts, MAP_KEY(0, db_int(host, 1)), SERIES_FIRST_GROUP);
    set_hosts(load, hosts);
}

static uint32_t group_of_host(struct load *load, int64_t host_id)
{
    sqlite3_stmt *host =
        DB_QUERY(load->db, "SELECT name FROM _hosts WHERE id = ?", DB_INT(host_id));
    const char *name = db_step(load->db, host) ? db_text(host, 0) : "";
    return SERIES_FIRST_GROUP + builder_group(&load->common.builder, name);
}

/* Keeps the hosts that have blocks in the buckets, and finds their groups. Unless whole hosts are
 * selected, a host must have a selected series there. */
static void select_hosts_in_range(struct load *load)
{
    struct map hosts = {0};
    ARRAY_EACH (bucket, load->common.buckets) {
        for (struct bucket_blocks blocks = bucket_blocks_start(load, bucket->id);
             bucket_blocks_next(&blocks);) {
            int64_t host_id = db_int(blocks.row, HOST_COLUMN);
            if (map_get(&hosts, MAP_KEY(0, host_id)))
                continue;
            uint32_t group = load->has_whole_hosts ? group_of_host(load, host_id)
                                                   : find_selected_series(load, blocks.row);
            if (group != SERIES_REJECTED)
                map_put(&hosts, MAP_KEY(0, host_id), group);
        }
    }
    set_hosts(load, hosts);
}

static void select_hosts(struct load *load)
{
    const struct profile_request *request = load->common.builder.request;
    struct filter any_host = *request->filter;
    any_host.values[FIELD_HOST].count = 0;
    bool narrows_hosts = filter_narrows_series(&any_host);
    bool is_by_host = request->group_by && field_by_name(request->group_by) == FIELD_HOST;
    load->has_whole_hosts = !narrows_hosts && (is_by_host || !request->group_by);
    if (!load->has_whole_hosts)
        series_filter_init(&load->series, load->db, &load->common.builder);

    load->has_all_hosts = true;
    if (request->filter->values[FIELD_HOST].count > 0 || request->group_by)
        select_hosts_by_name(load, request->filter);
    if (narrows_hosts || is_by_host)
        select_hosts_in_range(load);
}

static void add_coverage(struct selected_bucket *bucket, sqlite3_stmt *block)
{
    struct interval covered = interval_intersect(
        (struct interval){db_int(block, FIRST_MS_COLUMN), db_int(block, END_MS_COLUMN)},
        (struct interval){0, bucket->duration * 1000});
    bucket->watched_ms =
        MAX(bucket->watched_ms, MIN(db_int(block, WATCHED_COLUMN), interval_length(covered)));
    if (interval_length(covered) == 0)
        return;
    bucket->first_ms = bucket->end_ms ? MIN(bucket->first_ms, covered.start_ms) : covered.start_ms;
    bucket->end_ms = MAX(bucket->end_ms, covered.end_ms);
}

static void select_buckets(void *context)
{
    struct load *load = context;
    const struct profile_request *request = load->common.builder.request;
    load->event_id = DB_RUN(load->db, "SELECT id FROM _events WHERE name = ?",
                            DB_TEXT(load->common.builder.profile->event));
    if (load->event_id == 0)
        return;
    sqlite3_stmt *row = DB_QUERY(load->db, "SELECT id, time, duration FROM _buckets ORDER BY time");
    while (db_step(load->db, row))
        if (filter_accepts_interval(request->filter, db_int(row, 1), db_int(row, 2)))
            ARRAY_PUSH(load->common.buckets, (struct selected_bucket){.id = db_int(row, 0),
                                                                      .time = db_int(row, 1),
                                                                      .duration = db_int(row, 2),
                                                                      .watched_ms = -1,
                                                                      .weight = -1});
    select_hosts(load);

    size_t kept = 0;
    ARRAY_EACH (bucket, load->common.buckets) {
        /* Find the longest that any host was sampled. None can exceed the bucket's duration. */
        struct bucket_blocks blocks = bucket_blocks_start(load, bucket->id);
        while (bucket->watched_ms < bucket->duration * 1000 && bucket_blocks_next(&blocks))
            add_coverage(bucket, blocks.row);
        if (bucket->watched_ms >= 0)
            load->common.buckets.items[kept++] = *bucket;
    }
    load->common.buckets.count = kept;
}

/* Is called with each chunk of a selected series. Returns the weight of its samples. */
typedef double chunk_adder(struct load *load, uint32_t group, struct chunk chunk);

struct block_scan {
    struct load *load;
    struct selected_bucket *bucket;
    chunk_adder *add;
    /* A profile is never grouped both by time and by group_by, so one of these adds nothing. */
    uint32_t time_group, host_group;
};

static void scan_chunk(void *context, struct chunk chunk)
{
    const struct block_scan *scan = context;
    struct load *load = scan->load;
    uint32_t group = load->has_whole_hosts ? scan->host_group
                                           : series_filter_get(&load->series, chunk.series_id);
    if (group == SERIES_REJECTED)
        scan->bucket->is_shared = true;
    else
        scan->bucket->weight +=
            scan->add(load, scan->time_group + group - SERIES_FIRST_GROUP, chunk);
}

static void scan_block(struct load *load, struct selected_bucket *bucket,
                       const struct bucket_blocks *block, chunk_adder *add)
{
    struct builder *builder = &load->common.builder;
    int64_t chunks = db_int(block->row, CHUNKS_COLUMN);
    if (!load->has_whole_hosts && find_selected_series(load, block->row) == SERIES_REJECTED) {
        bucket->is_shared |= chunks > 0;
        return;
    }
    struct block_scan scan = {load, bucket, add, .host_group = block->group};
    if (builder->request->time_steps)
        scan.time_group = profile_group_at(builder->profile, bucket->time);
    struct block stored = {.id = db_int(block->row, ID_COLUMN),
                           .chunks = chunks,
                           .thinned_by = sqlite3_column_double(block->row, THINNED_BY_COLUMN)};
    if (!load->has_whole_hosts || builder_needs_stacks(builder) || stored.thinned_by > 1) {
        block_each_chunk(load->db, &stored, scan_chunk, &scan);
        return;
    }
    struct cost cost = {db_uint(block->row, COUNT_COLUMN), db_uint(block->row, WEIGHT_COLUMN)};
    builder_add_cost(builder, scan.time_group + block->group - SERIES_FIRST_GROUP, 0, cost);
    bucket->weight += (double)cost.weight;
}

/* Visits all selected samples, and sets `weight` and `is_shared` in each bucket. */
static void scan_samples(struct load *load, chunk_adder *add)
{
    bool needs_edges = host_edges_are_needed(load->common.builder.request);
    ARRAY_EACH (bucket, load->common.buckets) {
        bucket->weight = 0;
        struct bucket_blocks blocks = bucket_blocks_start(load, bucket->id);
        while (bucket_blocks_next(&blocks)) {
            struct selected_bucket part = *bucket;
            part.weight = 0;
            part.is_shared = false;
            scan_block(load, &part, &blocks, add);
            bucket->weight += part.weight;
            bucket->is_shared |= part.is_shared;
            if (needs_edges)
                host_edges_add(&load->common.edges, blocks.group - SERIES_FIRST_GROUP, &part);
        }
    }
}

static bool is_selected_host(const struct load *load, int64_t host_id)
{
    return load->has_all_hosts || map_get(&load->hosts, MAP_KEY(0, host_id));
}

static void read_overlaps(void *context)
{
    struct load *load = context;
    struct profile *profile = load->common.builder.profile;
    struct interval range = profile_load_range(&load->common);
    sqlite3_stmt *row = DB_QUERY(
        load->db,
        "SELECT host_id, losses ->> '" LOSS_SAMPLED_TWICE "' FROM _buckets b CROSS JOIN _blocks"
        " INDEXED BY _blocks_with_losses ON bucket_id = b.id AND losses NOT NULL"
        " WHERE time >= ?2 / 1000 AND time < ?3 / 1000 AND event_id = ?1"
        " AND instr(losses, '" LOSS_SAMPLED_TWICE "') AND json_valid(losses) AND _blocks.id <= ?4",
        DB_INT(load->event_id), DB_INT(range.start_ms), DB_INT(range.end_ms),
        DB_INT(load->last_block));
    while (db_step(load->db, row))
        if (is_selected_host(load, db_int(row, 0)))
            profile->surplus_samples = db_saturating_add(profile->surplus_samples, db_uint(row, 1));

    row = DB_QUERY(load->db,
                   "SELECT i.host_id, i.labels, a.labels FROM _spans i CROSS JOIN _spans a"
                   " ON (a.event_id, a.is_of_process, a.host_id, a.owner) = (?1, 0, i.host_id, 0)"
                   " AND a.end_ms > max(i.start_ms, ?2) AND a.start_ms < min(i.end_ms, ?3)"
                   " WHERE i.event_id = ?1 AND i.is_of_process = 0 AND i.is_imported"
                   " AND i.end_ms > ?2 AND i.start_ms < ?3 AND NOT a.is_imported",
                   DB_INT(load->event_id), DB_INT(range.start_ms), DB_INT(range.end_ms));
    const struct filter *filter = load->common.builder.request->filter;
    while (db_step(load->db, row))
        profile->has_imported_overlap |= is_selected_host(load, db_int(row, 0)) &&
                                         filter_accepts_labels(filter, db_text(row, 1)) &&
                                         filter_accepts_labels(filter, db_text(row, 2));
}

#define SPAN_COLUMNS "host_id, labels, is_of_process, start_ms, end_ms"
#define IS_IN_RANGE "event_id = ?1 AND end_ms > ?3 AND start_ms < ?4"

static void add_span(void *context, const struct span *span)
{
    struct profile_load *load = context;
    sampled_time_add(&load->time, &load->builder, span);
}

static void read_spans(void *context)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    struct interval range = profile_load_range(&load->common);
    SCOPED(late_times) late = late_times_find(load->db, builder->request->filter->snapshot, range);
    sqlite3_stmt *row =
        DB_QUERY(load->db,
                 "SELECT host_id, (SELECT name FROM _hosts WHERE id = host_id), labels,"
                 " is_of_process, max(start_ms, ?3), min(end_ms, ?4) FROM ("
                 "  SELECT " SPAN_COLUMNS " FROM _spans WHERE is_of_process = 0 AND " IS_IN_RANGE
                 "  UNION ALL SELECT " SPAN_COLUMNS " FROM _spans INDEXED BY _spans_of_processes"
                 "  WHERE ?2 AND is_of_process = 1 AND " IS_IN_RANGE ") WHERE labels != ''",
                 DB_INT(load->event_id), DB_INT(sampled_time_needs_labels(builder->request)),
                 DB_INT(range.start_ms), DB_INT(range.end_ms));
    while (db_step(load->db, row))
        if (is_selected_host(load, db_int(row, 0)))
            late_times_visit_rest(&late, db_int(row, 0), load->event_id,
                                  (struct span){db_text(row, 1),
                                                db_text(row, 2),
                                                db_int(row, 3),
                                                {db_int(row, 4), db_int(row, 5)}},
                                  add_span, &load->common);
}

static void read_host_times(void *context)
{
    struct load *load = context;
    ARRAY_EACH (bucket, load->common.buckets) {
        struct bucket_blocks blocks = bucket_blocks_start(load, bucket->id);
        while (bucket_blocks_next(&blocks))
            profile_load_add_host_time(&load->common, blocks.group - SERIES_FIRST_GROUP,
                                       bucket->time, bucket->duration,
                                       db_int(blocks.row, WATCHED_COLUMN));
    }
}

static inline void finish_addition(const struct addition *addition)
{
    if (addition->sum)
        cost_add(&addition->sum->cost, addition->cost);
}

/* Returns the stack's sum, or NULL if the stack cannot exist. */
static inline struct stack_sum *sum_of(struct load *load, uint64_t stack_id)
{
    struct stack_sum *sum = id_array_touch(&load->sums, stack_id);
    if (!sum)
        db_fail_damaged(load->db, "samples refer to a stack that is missing");
    return sum;
}

static double variance_of(struct load *load, const struct chunk *chunk)
{
    return builder_row_variance(&load->common.builder, chunk->weight,
                                (double)chunk->weight * chunk->variance_per_weight);
}

static double sum_by_stack(struct load *load, uint32_t group, struct chunk chunk)
{
    (void)group;
    struct cost whole = {0};
    while (chunk_next(load->db, &chunk)) {
        struct addition *addition = &load->additions[load->addition_count++ % PREFETCH_DISTANCE];
        finish_addition(addition);
        *addition = (struct addition){sum_of(load, chunk.stack_id), {chunk.count, chunk.weight}};
        __builtin_prefetch(addition->sum, 1);
        cost_add(&whole, addition->cost);
        if (chunk.is_thinned && addition->sum)
            addition->sum->variance += (float)variance_of(load, &chunk);
    }
    return (double)whole.weight;
}

static double sum_by_group(struct load *load, uint32_t group, struct chunk chunk)
{
    struct builder *builder = &load->common.builder;
    struct cost whole = {0};
    while (chunk_next(load->db, &chunk)) {
        const struct stack_sum *sum = id_array_find(&load->sums, chunk.stack_id);
        struct cost cost = {chunk.count, chunk.weight};
        builder_add_cost(builder, group, sum ? sum->stack : 0, cost);
        if (chunk.is_thinned)
            builder_add_variance(builder, group, sum ? sum->stack : 0, variance_of(load, &chunk));
        cost_add(&whole, cost);
    }
    return (double)whole.weight;
}

/* Does the work of sum_by_group for a profile without stacks, with one addition for the chunk. */
static double sum_without_stacks(struct load *load, uint32_t group, struct chunk chunk)
{
    if (chunk.is_thinned)
        return sum_by_group(load, group, chunk);
    struct cost whole = {0};
    while (chunk_next(load->db, &chunk))
        cost_add(&whole, (struct cost){chunk.count, chunk.weight});
    builder_add_cost(&load->common.builder, group, 0, whole);
    return (double)whole.weight;
}

static void add_sums(struct load *load, const packed_entries *entries)
{
    ARRAY_EACH (entry, *entries) {
        struct stack_sum *sum = sum_of(load, entry->key);
        if (sum)
            sum->cost = (struct cost){
                (uint64_t)MAX(db_signed_add((int64_t)sum->cost.count, entry->count), 0),
                (uint64_t)MAX(db_signed_add((int64_t)sum->cost.weight, entry->weight), 0)};
    }
}

static void subtract_chunk(void *context, struct chunk chunk)
{
    struct load *load = context;
    while (chunk_next(load->db, &chunk)) {
        struct stack_sum *sum = sum_of(load, chunk.stack_id);
        if (!sum)
            return;
        sum->cost.count -= MIN(chunk.count, sum->cost.count);
        sum->cost.weight -= MIN(chunk.weight, sum->cost.weight);
    }
}

/* The summary has all blocks, so this takes out the few that a snapshot leaves out. */
static void subtract_newer_blocks(struct load *load, const struct snapshot *snapshot)
{
    sqlite3_stmt *row = DB_QUERY(load->db, SNAPSHOT_LEFT_OUT("k.id, chunks, event_id"),
                                 DB_INT(snapshot->last_block), DB_INT(snapshot->until));
    while (db_step(load->db, row)) {
        struct block newer = {.id = db_int(row, 0), .chunks = db_int(row, 1), .thinned_by = 1};
        if (db_int(row, 2) == load->event_id)
            block_each_chunk(load->db, &newer, subtract_chunk, load);
    }
}

/* Reads the summary's sums by stack, and the changes that they do not include yet. */
static void read_summary(struct load *load)
{
    AUTO_FREE packed_entries entries = {0};
    for (uint64_t id = 0; id < load->sums.end; id += STACK_GENERATION, entries.count = 0) {
        packed_map_read(load->db, packed_map_of(MAP_STACK_SUMS, load->event_id), id,
                        id + STACK_GENERATION - 1, &entries);
        add_sums(load, &entries);
    }
    change_log_read(load->db, load->event_id, INT64_MAX, &entries);
    add_sums(load, &entries);
    const struct filter *filter = load->common.builder.request->filter;
    if (filter_fixes_samples(filter))
        subtract_newer_blocks(load, filter->snapshot);
}

static void read_stacks(void *context)
{
    struct load *load = context;
    const struct filter *filter = load->common.builder.request->filter;
    int64_t last_stack_id = DB_RUN(load->db, "SELECT max(id) FROM _stacks");
    load->sums = id_array_make(last_stack_id, sizeof(struct stack_sum));
    /* The summary has no variances. */
    if (filter_narrows_series(filter) || filter_narrows_time(filter) ||
        DB_RUN(load->db, "SELECT has_thinned OR is_summary_broken FROM _store"))
        scan_samples(load, sum_by_stack);
    else
        read_summary(load);
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++)
        finish_addition(&load->additions[i]);
    stack_reader_run(load->db, &load->common.builder, &load->sums);
}

static void read_group_costs(void *context)
{
    struct load *load = context;
    scan_samples(load,
                 builder_needs_stacks(&load->common.builder) ? sum_by_group : sum_without_stacks);
}

void sqlite_load_profile(struct db *db, const struct profile_request *request,
                         struct profile *profile)
{
    static const struct load_steps steps = {select_buckets,  read_stacks,   read_group_costs,
                                            read_host_times, read_overlaps, read_spans};
    SCOPED(load) load = {.common.builder = {request, profile}, .db = db};
    const struct filter *filter = request->filter;
    load.last_block = filter_fixes_samples(filter) ? filter->snapshot->last_block : INT64_MAX;
    profile_load_run(&load.common, &steps, &load);
}
