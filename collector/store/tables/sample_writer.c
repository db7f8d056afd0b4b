#include "collector/store/tables/sample_writer.h"

#include "collector/store/tables/forwarding_table.h"

enum {
    MAX_BUFFERED_ROWS = 1 << 17,
    /* Limits the _coverage rows for a batch's empty time buckets, as a batch may span 18 hours. */
    MAX_IDLE_COVERAGE_ROWS = 4096,
    /* An import's arrival time is rounded up to this, so that its batches share time buckets. */
    IMPORT_ROUNDING_S = 3600,
};

/* Times are clamped to this many seconds around 1970, so that arithmetic cannot overflow. */
#define MAX_TIME (INT64_C(1) << 48)

void sample_writer_init(struct sample_writer *writer, struct db *db, int64_t resolution_s)
{
    *writer = (struct sample_writer){.db = db, .resolution_s = MAX(resolution_s, 1)};
    dimensions_init(&writer->dimensions, db);
    writer->stacks = stack_table_create(db);
}

void sample_writer_deinit(struct sample_writer *writer)
{
    dimensions_deinit(&writer->dimensions);
    stack_table_destroy(writer->stacks);
    sample_rows_deinit(&writer->buffered);
    ARRAY_FREE(writer->event_ids);
    map_deinit(&writer->series_ids);
    sample_rows_deinit(&writer->rows);
    buffer_deinit(&writer->block);
}

static int64_t clamp_time(int64_t time)
{
    return MAX(-MAX_TIME, MIN(time, MAX_TIME));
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

static void merge_samples(struct sample_writer *writer)
{
    const struct sample_batch *batch = writer->batch;
    const int64_t *stack_ids = stack_table_intern(writer->stacks, batch);
    int64_t lead_s = writer->start_time - bucket_start(writer->start_time, writer->resolution_s);

    map_clear(&writer->series_ids);
    writer->rows.list.count = 0;
    ARRAY_EACH (sample, batch->samples) {
        struct sample_row row = {.count = 1, .weight = db_saturating_add(0, sample->weight)};
        row.keys[SAMPLE_KEY_BUCKET] = (uint64_t)((lead_s + sample->second) / writer->resolution_s);
        row.keys[SAMPLE_KEY_EVENT] = sample->event;
        row.keys[SAMPLE_KEY_SERIES] = series_of(writer, sample);
        row.keys[SAMPLE_KEY_STACK] = (uint64_t)stack_ids[sample->stack];
        ARRAY_PUSH(writer->rows.list, row);
    }
    sample_rows_merge(&writer->rows);
}

/* Queues sampled time (if reason is NULL) or a count of lost samples to be sent to ClickHouse. */
static void add_to_outbox(struct sample_writer *writer, int64_t bucket_id, size_t event,
                          int64_t first_ms, int64_t end_ms, uint64_t count, const char *reason)
{
    if (writer->is_forwarded)
        DB_RUN(writer->db,
               "INSERT INTO _outbox SELECT NULL, (SELECT coalesce(max(id), 0) FROM _blocks),"
               " ages_from, time, duration, ?2, ?3, ?4, max(?6 - ?5, 0), ?5, ?6, ?7, ?8"
               " FROM _buckets WHERE id = ?1",
               DB_INT(bucket_id), DB_INT(writer->host_id), DB_INT(writer->event_ids.items[event]),
               DB_INT(writer->batch->events.items[event].hz), DB_INT(first_ms), DB_INT(end_ms),
               DB_INT(count), DB_TEXT(reason));
}

/* Records that the agent was sampling from first_ms to end_ms, counted from the bucket's start. If
 * end_ms is not after first_ms, only the count of samples grows. */
static void add_coverage(struct sample_writer *writer, int64_t bucket_id, size_t event,
                         int64_t first_ms, int64_t end_ms, uint64_t sampled)
{
    DB_RUN(writer->db,
           "INSERT INTO _coverage"
           " VALUES (?1, ?2, ?3, ?4, max(?7 - ?6, 0), ?5, ?6, ?7)" COVERAGE_UPSERT,
           DB_INT(bucket_id), DB_INT(writer->host_id), DB_INT(writer->event_ids.items[event]),
           DB_INT(writer->batch->events.items[event].hz), DB_INT(sampled), DB_INT(first_ms),
           DB_INT(end_ms));
    add_to_outbox(writer, bucket_id, event, first_ms, end_ms, sampled, NULL);
}

/* Packs the samples of one time bucket and event into a row of _blocks, and buffers them for
 * _samples and _totals. Returns the number of samples. */
static uint64_t add_block(struct sample_writer *writer, int64_t bucket_id, size_t event,
                          const struct sample_row *rows, size_t count)
{
    int64_t event_id = writer->event_ids.items[event];
    sample_rows_pack(rows, count, &writer->block);
    DB_RUN(writer->db, "INSERT INTO _blocks VALUES (NULL, ?, ?, ?, 0, ?)", DB_INT(bucket_id),
           DB_INT(writer->host_id), DB_INT(event_id),
           DB_BLOB(writer->block.data, writer->block.size));

    uint64_t samples = 0;
    for (size_t i = 0; i < count; i++) {
        struct sample_row row = rows[i];
        row.keys[SAMPLE_KEY_BUCKET] = (uint64_t)bucket_id;
        row.keys[SAMPLE_KEY_EVENT] = (uint64_t)event_id;
        ARRAY_PUSH(writer->buffered.list, row);
        samples += row.count;
    }
    return samples;
}

/* Writes to _blocks and _coverage for each time bucket and event that the batch spans. writer->rows
 * is sorted by bucket and event too, so one pass over it is enough. */
static void add_buckets(struct sample_writer *writer)
{
    const struct sample_row *rows = writer->rows.list.items;
    size_t next = 0, count = writer->rows.list.count, idle_rows = 0;
    int64_t width = writer->resolution_s, start = writer->start_time;
    int64_t end = start + writer->batch->seconds, time = bucket_start(start, width);

    for (uint64_t bucket = 0; time < end; bucket++, time += width) {
        int64_t first_ms = MAX((start - time) * 1000 + writer->batch->head_ms, 0);
        int64_t end_ms = MIN((end - time) * 1000 - writer->batch->tail_ms, width * 1000);
        for (size_t event = 0; event < writer->batch->events.count; event++) {
            size_t first = next;
            while (next < count && rows[next].keys[SAMPLE_KEY_BUCKET] == bucket &&
                   rows[next].keys[SAMPLE_KEY_EVENT] == event)
                next++;
            if (next == first && ++idle_rows > MAX_IDLE_COVERAGE_ROWS)
                continue;
            int64_t bucket_id = bucket_at(writer, time);
            uint64_t sampled =
                next > first ? add_block(writer, bucket_id, event, &rows[first], next - first) : 0;
            add_coverage(writer, bucket_id, event, first_ms, end_ms, sampled);
        }
    }
}

/* Stores the batch's counts of lost samples, which may predate the batch, and returns their sum. */
static uint64_t add_losses(struct sample_writer *writer)
{
    uint64_t lost = 0;
    ARRAY_EACH (loss, writer->batch->losses) {
        uint64_t count = db_saturating_add(0, loss->count);
        if (count == 0)
            continue;
        int64_t time = bucket_start(clamp_time(loss->time), writer->resolution_s);
        int64_t bucket_id = bucket_at(writer, time);
        DB_RUN(writer->db,
               "INSERT INTO _losses VALUES (?, ?, ?, ?, ?, ?)"
               " ON CONFLICT DO UPDATE SET " DB_ADD("count"),
               DB_INT(time), DB_INT(bucket_id), DB_INT(writer->host_id),
               DB_INT(writer->event_ids.items[loss->event]), DB_TEXT(loss->reason), DB_INT(count));
        add_coverage(writer, bucket_id, loss->event, writer->resolution_s * 1000, 0, count);
        add_to_outbox(writer, bucket_id, loss->event, 0, 0, count, loss->reason);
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
           " cpus = nullif(?7, 0), agent_version = nullif(?8, '')"
           " WHERE id = ?9 AND (imported > ?1 OR imported = ?1 AND last_seen <= ?2)",
           DB_INT(batch->imported), DB_INT(batch->arrival_time), DB_INT(host->skew_ms),
           DB_TEXT(host->arch), DB_TEXT(host->kernel), DB_TEXT(host->cpu_model), DB_INT(host->cpus),
           DB_TEXT(host->agent_version), DB_INT(writer->host_id));
}

void sample_writer_add(struct sample_writer *writer, const struct sample_batch *batch)
{
    writer->batch = batch;
    writer->start_time = clamp_time(batch->start_time);
    writer->host_id = dimensions_host(&writer->dimensions, batch->host.name);
    writer->event_ids.count = 0;
    ARRAY_EACH (event, batch->events)
        ARRAY_PUSH(writer->event_ids, dimensions_event(&writer->dimensions, event->type.name));

    writer->is_forwarded = forwarding_has_begun(writer->db);
    merge_samples(writer);
    add_buckets(writer);
    update_host(writer, add_losses(writer));
    writer->batch = NULL;
}

bool sample_writer_is_full(const struct sample_writer *writer)
{
    return writer->buffered.list.count >= MAX_BUFFERED_ROWS;
}

bool sample_writer_flush(struct sample_writer *writer)
{
    sample_rows_write(&writer->buffered, writer->db);
    return stack_table_flush(writer->stacks);
}

void sample_writer_forget(struct sample_writer *writer)
{
    dimensions_forget(&writer->dimensions);
    stack_table_forget(writer->stacks);
}
