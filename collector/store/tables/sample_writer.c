#include "collector/store/tables/sample_writer.h"

#include "collector/store/tables/branch_table.h"
#include "collector/store/tables/span_table.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    MAX_BUFFERED_ROWS = 1 << 17,
    /* Limits the blocks for a batch's empty time buckets, as a batch may span 18 hours. */
    MAX_IDLE_BLOCKS = 4096,
    /* An import's arrival time is rounded up to this, so that its batches share time buckets. */
    IMPORT_ROUNDING_S = 3600,
    LOG_INTERVAL_MS = 3600 * 1000,
    MAX_LOGGED_TOPICS = 1 << 14,
};

void sample_writer_init(struct sample_writer *writer, struct db *db, int64_t resolution_s)
{
    *writer = (struct sample_writer){.db = db, .resolution_s = MAX(resolution_s, 1)};
    dimensions_init(&writer->dimensions, db);
    function_table_init(&writer->functions, db);
    location_table_init(&writer->locations, &writer->functions);
    writer->stacks = stack_table_create(db);
    writer->blocks = (struct block_table){db, {db}};
}

void sample_writer_deinit(struct sample_writer *writer)
{
    dimensions_deinit(&writer->dimensions);
    function_table_deinit(&writer->functions);
    location_table_deinit(&writer->locations);
    stack_table_destroy(writer->stacks);
    block_table_deinit(&writer->blocks);
    ARRAY_FREE(writer->additions);
    map_deinit(&writer->addition_numbers);
    ARRAY_FREE(writer->event_ids);
    map_deinit(&writer->series_ids);
    map_deinit(&writer->logged);
}

static int64_t bucket_at(struct sample_writer *writer, int64_t time)
{
    int64_t arrival_time = writer->batch->arrival_time, width_s = writer->resolution_s;
    /* A bucket's age counts from arrival at the latest, or samples dated in the future would
     * outlive the retention. */
    struct bucket bucket = {.time = time, .duration_s = width_s};
    bucket.ages_from = bucket_start(MIN(time, arrival_time), width_s) + width_s;
    if (writer->batch->imported) {
        bucket.imported_at = bucket_start(arrival_time + IMPORT_ROUNDING_S - 1, IMPORT_ROUNDING_S);
        bucket.ages_from = arrival_time + 1;
    }
    return dimensions_bucket(&writer->dimensions, &bucket);
}

static uint64_t series_of(struct sample_writer *writer, const struct sample *sample)
{
    struct map_key key = MAP_KEY(sample->thread, sample->event);
    uint64_t id = map_get(&writer->series_ids, key);
    if (id)
        return id;
    const struct sampled_thread *thread = &writer->batch->threads.items[sample->thread];
    const struct sampled_process *process = &writer->batch->processes.items[thread->process];
    int64_t workload_id = dimensions_workload(&writer->dimensions, writer->host_id, process);
    id = (uint64_t)dimensions_series(&writer->dimensions, workload_id,
                                     writer->event_ids.items[sample->event], process->pid, thread);
    if (id)
        map_put(&writer->series_ids, key, id);
    return id;
}

/* Returns what the transaction adds to the block of this time and event. It may move at the next
 * call. */
static struct block *addition_at(struct sample_writer *writer, int64_t time, size_t event)
{
    struct block_key key = {bucket_at(writer, time), writer->host_id,
                            writer->event_ids.items[event]};
    uint64_t *number = map_slot(&writer->addition_numbers, map_key_of_bytes(&key, sizeof(key)));
    if (!*number) {
        ARRAY_PUSH(writer->additions, (struct block){key});
        *number = writer->additions.count;
        writer->buffered_rows++;
    }
    return &writer->additions.items[*number - 1];
}

/* Adds the time that the batch covers in a bucket. Another agent's time does not count again. */
static struct block *cover_bucket(struct sample_writer *writer, int64_t time, size_t event)
{
    const struct sample_batch *batch = writer->batch;
    int64_t time_ms = time * 1000;
    struct interval covered =
        interval_intersect(sample_batch_interval(batch),
                           (struct interval){time_ms, time_ms + writer->resolution_s * 1000});
    int64_t watched_ms =
        interval_length(covered) - intervals_within(&writer->known_times[event], covered);
    struct block *block = addition_at(writer, time, event);
    block_add_coverage(block, (struct block_coverage){batch->events.items[event].hz, watched_ms,
                                                      covered.start_ms - time_ms,
                                                      covered.end_ms - time_ms});
    return block;
}

static void add_samples(struct sample_writer *writer)
{
    const struct sample_batch *batch = writer->batch;
    const int64_t *location_ids =
        location_table_intern(&writer->locations, batch, stack_table_last_id(writer->stacks) + 1);
    const int64_t *stack_ids = stack_table_intern(writer->stacks, batch, location_ids);
    int64_t width = writer->resolution_s, first_time = bucket_start(writer->start_time, width);

    /* Maps a bucket's time and an event's index to their index in writer->additions plus one. */
    SCOPED(map) numbers = {0};
    map_clear(&writer->series_ids);
    ARRAY_EACH (sample, batch->samples) {
        int64_t time = bucket_start(writer->start_time + sample->second, width);
        uint64_t *number = map_slot(&numbers, MAP_KEY(time, sample->event));
        if (!*number) {
            const struct block *covered = cover_bucket(writer, time, sample->event);
            *number = (uint64_t)(covered - writer->additions.items) + 1;
        }
        struct block *block = &writer->additions.items[*number - 1];
        block->coverage.sampled = db_saturating_add(block->coverage.sampled, 1);
        ARRAY_PUSH(block->rows, (struct thinning_row){(uint64_t)stack_ids[sample->stack],
                                                      series_of(writer, sample), 1,
                                                      db_saturating_add(0, sample->weight)});
    }
    writer->buffered_rows += batch->samples.count;

    size_t idle_blocks = 0;
    for (int64_t time = first_time; time < writer->start_time + batch->seconds; time += width)
        for (size_t event = 0; event < batch->events.count; event++)
            if (!map_get(&numbers, MAP_KEY(time, event)) && ++idle_blocks <= MAX_IDLE_BLOCKS)
                cover_bucket(writer, time, event);
}

/* Stores the batch's counts of lost samples, which may predate the batch, and returns their sum. */
static uint64_t add_losses(struct sample_writer *writer)
{
    uint64_t lost = 0;
    ARRAY_EACH (loss, writer->batch->losses) {
        uint64_t count = db_saturating_add(0, loss->count);
        if (count == 0)
            continue;
        int64_t time = bucket_start(sample_clamp_time(loss->time), writer->resolution_s);
        struct block *block = addition_at(writer, time, loss->event);
        block_add_loss(block, loss->reason, count);
        block_add_coverage(block, (struct block_coverage){
                                      writer->batch->events.items[loss->event].hz,
                                      .first_ms = writer->resolution_s * 1000, .sampled = count});
        lost = db_saturating_add(lost, count);
    }
    return lost;
}

static void update_host(struct sample_writer *writer, uint64_t lost)
{
    const struct sample_batch *batch = writer->batch;
    const struct sampled_host *host = &batch->host;
    DB_RUN(writer->db,
           "UPDATE _hosts SET sampled = CAST(sampled + ? AS INTEGER),"
           " lost = CAST(lost + ? AS INTEGER) WHERE id = ?",
           DB_INT(db_saturating_add(lost, batch->samples.count)), DB_INT(lost),
           DB_INT(writer->host_id));
    /* The host's details come from its latest batch, but a perf.data import never overrides those
     * from a live agent. */
    DB_RUN(writer->db,
           "UPDATE _hosts SET imported = ?1, last_seen = ?2, clock_skew = ?3 / 1000.0,"
           " arch = nullif(?4, ''), kernel = nullif(?5, ''), cpu_model = nullif(?6, ''),"
           " cpus = nullif(?7, 0), agent_version = nullif(?8, ''),"
           " distribution = coalesce(nullif(?10, ''), distribution)"
           " WHERE id = ?9 AND (imported > ?1 OR imported = ?1 AND last_seen <= ?2)",
           DB_INT(batch->imported), DB_INT(batch->arrival_time), DB_INT(host->skew_ms),
           DB_TEXT(host->arch), DB_TEXT(host->kernel), DB_TEXT(host->cpu_model), DB_INT(host->cpus),
           DB_TEXT(host->agent_version), DB_INT(writer->host_id), DB_TEXT(host->distribution));
}

void sample_writer_find_ids(struct sample_writer *writer, const struct sample_batch *batch)
{
    writer->host_id = dimensions_host(&writer->dimensions, batch->host.name);
    writer->event_ids.count = 0;
    ARRAY_EACH (event, batch->events)
        ARRAY_PUSH(writer->event_ids, dimensions_event(&writer->dimensions, event->type.name));
}

bool sample_writer_may_log(struct sample_writer *writer, enum log_topic topic)
{
    if (writer->logged.count >= MAX_LOGGED_TOPICS)
        map_clear(&writer->logged);
    uint64_t *due_ms = map_slot(&writer->logged, MAP_KEY(writer->host_id, topic));
    uint64_t now_ms = (uint64_t)clock_monotonic_ms();
    if (*due_ms > now_ms)
        return false;
    *due_ms = now_ms + LOG_INTERVAL_MS;
    return true;
}

void sample_writer_add(struct sample_writer *writer, const struct wire_uuid *run,
                       const struct sample_batch *batch)
{
    writer->batch = batch;
    writer->start_time = sample_clamp_time(batch->start_time);
    sample_writer_find_ids(writer, batch);
    const int64_t *event_ids = writer->event_ids.items;
    AUTO_FREE struct intervals *known_times = NEW_ARRAY(struct intervals, batch->events.count);
    writer->known_times = known_times;
    bool meets_other_origin = false;
    for (size_t i = 0; i < batch->events.count; i++)
        meets_other_origin |=
            span_table_add(writer->db, writer->host_id, event_ids[i], batch, i, &known_times[i]);
    span_table_add_processes(writer->db, writer->host_id, event_ids, batch, run);
    if (meets_other_origin && sample_writer_may_log(writer, LOG_IMPORTED_OVERLAP))
        log_warning("%s: an imported recording covers a time that an agent sampled too; a process "
                    "that is in both counts twice, unless a label tells them apart",
                    batch->host.name);

    add_samples(writer);
    branch_table_add(writer->db, batch);
    update_host(writer, add_losses(writer));
    for (size_t i = 0; i < batch->events.count; i++)
        intervals_deinit(&known_times[i]);
    writer->known_times = NULL;
    writer->batch = NULL;
}

bool sample_writer_is_full(const struct sample_writer *writer)
{
    return writer->buffered_rows >= MAX_BUFFERED_ROWS;
}

bool sample_writer_flush(struct sample_writer *writer)
{
    stack_table_flush(writer->stacks);
    ARRAY_EACH (addition, writer->additions) {
        block_table_add(&writer->blocks, addition);
        block_deinit(addition);
    }
    writer->additions.count = writer->buffered_rows = 0;
    map_clear(&writer->addition_numbers);
    change_log_flush(&writer->blocks.log);
    function_table_flush(&writer->functions);
    return location_table_flush(&writer->locations);
}

void sample_writer_forget(struct sample_writer *writer)
{
    dimensions_forget(&writer->dimensions);
    function_table_forget(&writer->functions);
    location_table_forget(&writer->locations);
    stack_table_forget(writer->stacks);
}
