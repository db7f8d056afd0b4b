/* The boundaries and ids of an import's batches depend only on the records, the host name and the
 * labels, and not on the current time or on which binaries are available. If a recording is
 * imported twice, the collector therefore recognises the batches as duplicates. A cut copy has
 * other batches, and its samples are recognised one by one; see encode/origins.h. */
#include "agent/import/importer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>
#include <xxhash.h>

#include "agent/import/describe.h"
#include "agent/import/recorded_system.h"
#include "agent/import/sorter.h"
#include "agent/perf/event_spec.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

/* These limits keep a batch within those of the wire format. Do not change them, or what is hashed:
 * recordings that were already imported would get new batch ids and be stored again. */
#define BATCH_SAMPLES 16384
#define BATCH_RECORD_BYTES (8 * MIB - 64 * KIB)
#define BATCH_SPAN_NS ((uint64_t)(3600 * NS_PER_S))
#define HASHED_SAMPLE_BYTES 64

#define SORTER_BYTES (64 * MIB)
#define PROGRESS_RECORDS 8192
#define MISC_FILTERED_BY_BPF (1 << 15)

struct importer {
    struct importer_setup setup;
    const char *name; /* What messages call the recording. */
    struct recording recording;
    struct recorded_system system;
    struct sorter sorter;
    uint64_t sample_count, malformed_count;
    pthread_t thread;
    bool is_running;
    atomic_bool is_interrupted;
    struct error failure; /* Its kind is ERROR_NONE until something fails. */

    /* NULL until the first record has been sorted by time. By then, a piped recording has named its
     * events, and the wall-clock offset can be estimated. */
    struct pipeline *pipeline;
    /* A running hash of the host, labels, events and samples. It becomes each batch's id.run. */
    XXH3_state_t *hash;
    struct origins origins;
    /* For each of the recording's events, its index in the plan plus 1, or 0 if it has none. */
    ARRAY(uint32_t) positions;
    bool has_seen_sample;

    /* These three describe the batch that is being filled. */
    uint64_t start_ns;
    size_t batch_samples, record_bytes;

    /* The samples lost according to LOST records, and according to perf's closing totals. */
    uint64_t ring_losses, total_losses;
    uint32_t total_event;
};

static int compare_labels(const void *left, const void *right)
{
    const struct label *a = left, *b = right;
    return strcmp(a->key, b->key);
}

/* Appends the labels and the events, which tell recordings apart even if their samples do not. */
static void append_identity(const struct importer *importer, struct buffer *out)
{
    struct plan *plan = importer->setup.plan;
    ARRAY_SORT(plan->labels.list, compare_labels);
    ARRAY_EACH (label, plan->labels.list) {
        buffer_append(out, label->key, strlen(label->key) + 1);
        buffer_append(out, label->value, strlen(label->value) + 1);
    }
    /* Only the oldest part of each attr is hashed, because the full size of the struct depends on
     * the kernel headers that the agent was built with. */
    ARRAY_EACH (event, importer->recording.header.events)
        buffer_append(out, &event->attr, PERF_ATTR_SIZE_VER0);
}

static void hash_identity(struct importer *importer)
{
    const char *host = importer->setup.plan->host;
    SCOPED_BUFFER identity = {0};
    buffer_append(&identity, host, strlen(host) + 1);
    append_identity(importer, &identity);
    XXH3_128bits_reset(importer->hash);
    XXH3_128bits_update(importer->hash, identity.data, identity.size);
}

/* Call this for each sample, in the order of the file. */
static struct origin next_origin(struct importer *importer, struct cursor sample)
{
    if (importer->sample_count++ == 0) {
        SCOPED_BUFFER identity = {0};
        append_identity(importer, &identity);
        origins_hash(&importer->origins, identity.data, identity.size);
    }
    origins_hash(&importer->origins, sample.at, MIN(sample.left, HASHED_SAMPLE_BYTES));
    return origins_next(&importer->origins);
}

static void deliver(void *context, struct batch *batch)
{
    struct importer *importer = context;
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(importer->hash));
    memcpy(batch->id.run.bytes, digest.digest, sizeof batch->id.run.bytes);
    batch->has_own_run = true;
    recorded_system_note_missing(&importer->system, batch);
    importer->setup.deliver(importer->setup.context, batch);
}

static void flush(struct importer *importer)
{
    pipeline_flush(importer->pipeline);
    importer->batch_samples = importer->record_bytes = 0;
}

/* Ends the batch, and includes the samples that are still waiting for a deferred callchain. */
static void flush_all(struct importer *importer)
{
    pipeline_release_held(importer->pipeline);
    flush(importer);
}

static uint32_t *position_of(struct importer *importer, size_t event)
{
    while (importer->positions.count <= event)
        ARRAY_PUSH(importer->positions, 0);
    return &importer->positions.items[event];
}

static void list_event(struct importer *importer, size_t event)
{
    struct plan *plan = importer->setup.plan;
    ARRAY_PUSH(plan->events, describe_event(&importer->recording.header, event));
    *position_of(importer, event) = (uint32_t)plan->events.count;
}

/* Returns the plan's index for one of the header's events, adding the event if necessary.
 *
 * An event can be missing from the plan because a pipe announced it late, or because a wildcard
 * matched more tracepoints than one batch can hold. A batch can hold only the events that the plan
 * had when the batch began, so adding an event ends the current batch. */
static uint32_t find_or_add_event(struct importer *importer, uint32_t event)
{
    struct plan *plan = importer->setup.plan;
    if (*position_of(importer, event) != 0)
        return *position_of(importer, event) - 1;
    if (plan->events.count == WIRE_MAX_EVENTS) {
        flush_all(importer);
        ARRAY_EACH (listed, plan->events)
            free(listed->name);
        plan->events.count = importer->positions.count = 0;
    }
    list_event(importer, event);
    flush(importer);
    return *position_of(importer, event) - 1;
}

static void create_pipeline_once(struct importer *importer)
{
    if (importer->pipeline)
        return;
    const struct header *header = &importer->recording.header;
    const struct plan *plan = importer->setup.plan;
    hash_identity(importer);
    for (size_t i = 0; i < header->events.count && plan->events.count < WIRE_MAX_EVENTS; i++)
        if (describe_takes_samples(&header->events.items[i].attr))
            list_event(importer, i);
    if (plan->events.count == 0)
        list_event(importer, 0);

    /* The pipeline starts at time 0, because that is the time of the records that perf synthesizes
     * for processes that were already running. */
    importer->pipeline = pipeline_create(&(struct pipeline_setup){
        .plan = plan,
        .system = &importer->system.interface,
        .binaries = importer->setup.binaries,
        .origins = &importer->origins,
        .wall_offset_ns = describe_wall_offset_ns(&importer->recording, importer->sorter.latest_ns),
        .deliver = deliver,
        .context = importer});
    struct record idle = {.type = PERF_RECORD_COMM, .comm = "swapper"};
    struct record unknown = {
        .type = PERF_RECORD_COMM, .pid = UINT32_MAX, .tid = UINT32_MAX, .comm = "[unknown]"};
    pipeline_add_metadata(importer->pipeline, &idle);
    pipeline_add_metadata(importer->pipeline, &unknown);
}

/* Starts a new batch at time_ns if there has been no sample yet, or if BATCH_SPAN_NS has passed
 * since this function last started one. Other batches start where the previous one ended. */
static void move_to(struct importer *importer, uint64_t time_ns)
{
    if (importer->has_seen_sample && time_ns - MIN(time_ns, importer->start_ns) < BATCH_SPAN_NS)
        return;
    if (importer->has_seen_sample)
        flush_all(importer);
    importer->start_ns = MAX(importer->start_ns, time_ns);
    pipeline_skip_to(importer->pipeline, time_ns);
}

static void add_sample(struct importer *importer, const struct sorted_record *sorted,
                       struct record *record)
{
    if (importer->batch_samples == BATCH_SAMPLES || importer->record_bytes >= BATCH_RECORD_BYTES)
        flush(importer);
    uint32_t event = find_or_add_event(importer, sorted->event);
    XXH3_128bits_update(importer->hash, sorted->bytes.at,
                        MIN(sorted->bytes.left, HASHED_SAMPLE_BYTES));
    /* Fill in the thread and the period if the recording did not include them. */
    const struct perf_event_attr *attr = &importer->setup.plan->events.items[event].attr;
    if (!(attr->sample_type & PERF_SAMPLE_TID))
        record->pid = record->tid = UINT32_MAX;
    if (!(attr->sample_type & PERF_SAMPLE_PERIOD) && attr->freq && attr->sample_freq &&
        event_is_clock(attr))
        record->sample.period = NS_PER_S / attr->sample_freq;
    record->time_ns = sorted->time_ns;
    record->sample.origin = sorted->origin;
    pipeline_add_sample(importer->pipeline, event, record);
    importer->has_seen_sample = true;
    importer->batch_samples++;
    importer->record_bytes += sorted->bytes.left;
}

/* Events share their rings, so a loss may be reported by an event that takes no samples. Such a
 * loss is counted under the plan's first event. */
static void count_lost(struct importer *importer, uint32_t event, enum loss_reason reason,
                       uint64_t count)
{
    uint32_t position = *position_of(importer, event);
    if (count > 0)
        pipeline_add_lost(importer->pipeline, position ? position - 1 : 0, reason, count);
}

static void add_throttling(struct importer *importer, const struct sorted_record *sorted,
                           struct record *record)
{
    uint32_t position = *position_of(importer, sorted->event);
    const struct perf_event_attr *attr =
        &importer->recording.header.events.items[sorted->event].attr;
    if (!(attr->sample_type & PERF_SAMPLE_TID) || !attr->sample_id_all)
        record->pid = record->tid = UINT32_MAX;
    if (position && record->time_ns == sorted->time_ns)
        pipeline_add_throttling(importer->pipeline, position - 1, record);
}

/* A LOST record means that a ring was full. A LOST_SAMPLES record with a time means that the
 * hardware dropped samples. One without a time is perf's closing total of ring losses, which
 * includes those that LOST records have already reported. */
static void add_loss(struct importer *importer, const struct sorted_record *sorted,
                     const struct record *record)
{
    struct cursor bytes = sorted->bytes;
    uint64_t count = MIN(record->lost_count, UINT32_MAX);
    if (cursor_u32(&bytes) == PERF_RECORD_LOST) {
        importer->ring_losses += count;
        count_lost(importer, sorted->event, LOSS_RING_FULL, count);
    } else if (record->time_ns != 0) {
        count_lost(importer, sorted->event, LOSS_HARDWARE, count);
    } else if (!(record->misc & MISC_FILTERED_BY_BPF)) {
        importer->total_losses += count;
        importer->total_event = sorted->event;
    }
}

/* Returns whether perf synthesized this fork for a process that was already running. Such a process
 * must not inherit its parent's mappings, because it may have called exec since. */
static bool is_synthesized_fork(const struct record *record)
{
    return record->type == PERF_RECORD_FORK && record->pid != record->parent.pid &&
           ((record->misc & PERF_RECORD_MISC_FORK_EXEC) || record->time_ns == 0);
}

static void add_metadata(struct importer *importer, struct record *record, uint64_t time_ns)
{
    unsigned mode = record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
    if (mode == PERF_RECORD_MISC_GUEST_KERNEL || mode == PERF_RECORD_MISC_GUEST_USER ||
        is_synthesized_fork(record))
        return;
    if (record->type == PERF_RECORD_MMAP && mode == PERF_RECORD_MISC_KERNEL) {
        recorded_kernel_map(importer->system.kernel, &record->mapping, &importer->failure);
        return;
    }
    if (record->type != PERF_RECORD_KSYMBOL && (record->pid == 0 || record->pid == UINT32_MAX))
        return;
    if (record->type == PERF_RECORD_MMAP)
        recorded_system_identify(&importer->system, &record->mapping);
    record->time_ns = time_ns;
    pipeline_add_metadata(importer->pipeline, record);
    pipeline_advance(importer->pipeline, time_ns);
}

static bool should_continue(struct importer *importer)
{
    if (importer->failure.kind == ERROR_NONE && importer->is_interrupted &&
        importer->recording.input.is_file)
        error_set(&importer->failure, ERROR_SYSTEM,
                  "interrupted; import %s again to store the rest", importer->name);
    return importer->failure.kind == ERROR_NONE;
}

/* Receives each record in time order from the sorter, and passes it to the pipeline. */
static void feed(void *context, const struct sorted_record *sorted)
{
    struct importer *importer = context;
    if (!should_continue(importer))
        return;
    create_pipeline_once(importer);
    struct record record;
    if (!record_parse(&importer->recording.header.events.items[sorted->event].attr, sorted->bytes,
                      &record))
        return;
    move_to(importer, sorted->time_ns);
    if (record.type == PERF_RECORD_SAMPLE) {
        add_sample(importer, sorted, &record);
    } else if (record.type == RECORD_CALLCHAIN_DEFERRED) {
        importer->record_bytes += sorted->bytes.left;
        pipeline_add_deferred(importer->pipeline, &record);
    } else if (record.type == PERF_RECORD_LOST) {
        add_loss(importer, sorted, &record);
    } else if (record_type_is_throttling(record.type)) {
        add_throttling(importer, sorted, &record);
    } else {
        add_metadata(importer, &record, sorted->time_ns);
    }
}

static bool is_wanted(uint32_t type)
{
    return type == PERF_RECORD_SAMPLE || type == PERF_RECORD_MMAP || type == PERF_RECORD_MMAP2 ||
           type == PERF_RECORD_COMM || type == PERF_RECORD_FORK || type == PERF_RECORD_EXIT ||
           type == PERF_RECORD_LOST || type == PERF_RECORD_LOST_SAMPLES ||
           type == PERF_RECORD_KSYMBOL || type == RECORD_CALLCHAIN_DEFERRED ||
           record_type_is_throttling(type);
}

static void take_record(struct importer *importer, uint32_t type, struct cursor bytes)
{
    const struct header *header = &importer->recording.header;
    bool is_sample = type == PERF_RECORD_SAMPLE;
    int event = header_event_of(header, bytes);
    if (event < 0 && !is_sample) /* It is from an event that the header does not list. */
        event = 0;
    struct record record;
    if (event < 0 || !record_parse(&header->events.items[event].attr, bytes, &record)) {
        importer->malformed_count += is_sample;
        return;
    }
    if (is_sample)
        record.sample.origin = next_origin(importer, bytes);

    /* A record without a time gets the latest time so far, which keeps its place in the file. */
    const struct perf_event_attr *attr = &header->events.items[event].attr;
    if (!(attr->sample_type & PERF_SAMPLE_TIME) || !(is_sample || attr->sample_id_all) ||
        record.time_ns > INT64_MAX)
        record.time_ns = importer->sorter.latest_ns;
    sorter_add(&importer->sorter, (uint32_t)event, bytes, &record);
}

static void read_records(struct importer *importer)
{
    const struct input *input = &importer->recording.input;
    struct cursor bytes;
    for (uint64_t count = 1;
         should_continue(importer) && recording_next(&importer->recording, &bytes); count++) {
        struct cursor head = bytes;
        uint32_t type = cursor_u32(&head);
        if (type == RECORDING_FINISHED_ROUND && importer->sample_count > 0)
            sorter_end_round(&importer->sorter);
        else if (is_wanted(type))
            take_record(importer, type, bytes);
        if (count % PROGRESS_RECORDS == 0 && input->is_file)
            log_progress("importing, %" PRIu64 "%%", input->position * 100 / input->end);
        else if (count % PROGRESS_RECORDS == 0)
            log_progress("importing, %" PRIu64 " samples", importer->sample_count);
    }
    errno = input->errno_value;
    if (errno)
        error_errno(&importer->failure, "reading %s", importer->name);
}

/* Delivers the last batch with the remaining losses, and warns of anything that was missing. */
static void finish_import(struct importer *importer)
{
    create_pipeline_once(importer);
    count_lost(importer, importer->total_event, LOSS_RING_FULL,
               importer->total_losses - MIN(importer->total_losses, importer->ring_losses));
    count_lost(importer, 0, LOSS_MALFORMED, importer->malformed_count);
    flush_all(importer);

    if (importer->recording.damage)
        log_warning("%s: %s; importing the %" PRIu64 " samples that it holds", importer->name,
                    importer->recording.damage, importer->sample_count);
    else if (importer->sample_count == 0)
        log_warning("%s holds no samples", importer->name);
    if (importer->malformed_count > 0)
        log_warning("%s: %" PRIu64 " samples are malformed, and count as lost", importer->name,
                    importer->malformed_count);
    if (importer->setup.reports_missing_files)
        recorded_system_report(&importer->system);
}

static void *import_all(void *context)
{
    struct importer *importer = context;
    read_records(importer);
    sorter_finish(&importer->sorter);
    if (should_continue(importer))
        finish_import(importer);
    log_progress_end();
    importer->setup.on_done(importer->setup.context);
    return NULL;
}

static bool open_recording(struct importer *importer, struct error *err)
{
    const char *path = importer->setup.source.path;
    bool is_stdin = strcmp(path, "-") == 0;
    importer->name = is_stdin ? "standard input" : path;
    if (is_stdin && isatty(STDIN_FILENO))
        return error_set(err, ERROR_USAGE,
                         "standard input is a terminal; pipe a recording in, or name its file");
    int fd = is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "cannot open %s", importer->name);
    if (!recording_open(&importer->recording, fd, err))
        return error_wrap(err, "cannot import %s", importer->name);
    importer->recording.input.is_interrupted = &importer->is_interrupted;
    return true;
}

struct importer *importer_create(const struct importer_setup *setup, struct error *err)
{
    OWNED(importer) importer = NEW(struct importer);
    importer->setup = *setup;
    importer->sorter =
        (struct sorter){.max_bytes = SORTER_BYTES, .emit = feed, .context = importer};
    importer->hash = XXH3_createState();
    if (!recorded_system_init(&importer->system, &importer->recording, setup, err) ||
        !open_recording(importer, err))
        return NULL;
    describe_host(&importer->recording.header, setup->plan);
    /* The file form names its host at its end, so a cut copy of it does not. */
    const char *recorded_host = importer->recording.header.host;
    if (recorded_host && strcmp(recorded_host, setup->plan->host) == 0)
        importer->origins.host_alias = DESCRIBE_UNKNOWN_HOST;
    setup->plan->is_imported = true;
    return TAKE(importer);
}

void importer_destroy(struct importer *importer)
{
    if (!importer)
        return;
    importer_interrupt(importer);
    importer_finish(importer, &(struct pipeline_totals){0}, &(struct error){0});
    pipeline_destroy(importer->pipeline);
    origins_deinit(&importer->origins);
    XXH3_freeState(importer->hash);
    ARRAY_FREE(importer->positions);
    sorter_deinit(&importer->sorter);
    recorded_system_deinit(&importer->system);
    recording_deinit(&importer->recording);
    free(importer);
}

void importer_start(struct importer *importer)
{
    importer->thread = thread_start("importer", import_all, importer);
    importer->is_running = true;
}

void importer_interrupt(struct importer *importer)
{
    importer->is_interrupted = true;
}

bool importer_finish(struct importer *importer, struct pipeline_totals *totals, struct error *err)
{
    if (importer->is_running)
        pthread_join(importer->thread, NULL);
    importer->is_running = false;
    *totals =
        importer->pipeline ? pipeline_totals(importer->pipeline) : (struct pipeline_totals){0};
    *err = importer->failure;
    return err->kind == ERROR_NONE;
}
