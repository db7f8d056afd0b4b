#include "agent/import/feeder.h"

#include <xxhash.h>

#include "agent/import/describe.h"
#include "agent/perf/event_spec.h"
#include "shared/base/clock.h"

/* These limits keep a batch within those of the wire format. Do not change them, or what is hashed:
 * recordings that were already imported would get new batch ids and be stored again. */
#define BATCH_SAMPLES 16384
#define BATCH_RECORD_BYTES (8 * MIB - 64 * KIB)
#define BATCH_SPAN_NS ((uint64_t)(3600 * NS_PER_S))
#define HASHED_SAMPLE_BYTES 64

enum {
    MISC_FILTERED_BY_BPF = 1 << 15,
};

struct feeder {
    struct feeder_setup setup;
    struct pipeline *pipeline;
    /* A running hash of the host, labels, events and samples so far. It gives each batch its run
     * id. */
    XXH3_state_t *hash;
    /* For each event in the header, its index in the plan plus 1, or 0 if it is not in the plan. */
    ARRAY(uint32_t) positions;
    bool has_seen_sample;

    /* These three describe the batch that is being filled. */
    uint64_t start_ns;
    size_t sample_count, record_bytes;

    /* The samples lost according to LOST records, and according to perf's closing totals. */
    uint64_t ring_losses, total_losses;
    uint32_t total_event;
};

static void hash_text(struct feeder *feeder, const char *text)
{
    XXH3_128bits_update(feeder->hash, text, strlen(text) + 1);
}

static int compare_labels(const void *left, const void *right)
{
    const struct label *a = left, *b = right;
    return strcmp(a->key, b->key);
}

static void hash_identity(struct feeder *feeder)
{
    struct plan *plan = feeder->setup.plan;
    XXH3_128bits_reset(feeder->hash);
    hash_text(feeder, plan->host);
    ARRAY_SORT(plan->labels.list, compare_labels);
    ARRAY_EACH (label, plan->labels.list) {
        hash_text(feeder, label->key);
        hash_text(feeder, label->value);
    }
    /* Only the oldest part of each attr is hashed, because the full size of the struct depends on
     * the kernel headers that the agent was built with. */
    ARRAY_EACH (event, feeder->setup.header->events)
        XXH3_128bits_update(feeder->hash, &event->attr, PERF_ATTR_SIZE_VER0);
}

static void deliver(void *context, struct batch *batch)
{
    struct feeder *feeder = context;
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(feeder->hash));
    memcpy(batch->id.run.bytes, digest.digest, sizeof batch->id.run.bytes);
    batch->has_own_run = true;
    recorded_system_note_missing(feeder->setup.system, batch);
    feeder->setup.deliver(feeder->setup.context, batch);
}

static void flush(struct feeder *feeder)
{
    pipeline_flush(feeder->pipeline);
    feeder->sample_count = feeder->record_bytes = 0;
}

/* Ends the batch, and includes the samples that are still waiting for a deferred callchain. */
static void flush_all(struct feeder *feeder)
{
    pipeline_release_held(feeder->pipeline);
    flush(feeder);
}

static uint32_t *position_of(struct feeder *feeder, size_t event)
{
    while (feeder->positions.count <= event)
        ARRAY_PUSH(feeder->positions, 0);
    return &feeder->positions.items[event];
}

static void list_event(struct feeder *feeder, size_t event)
{
    struct plan *plan = feeder->setup.plan;
    ARRAY_PUSH(plan->events, describe_event(feeder->setup.header, event));
    *position_of(feeder, event) = (uint32_t)plan->events.count;
}

static void list_sampling_events(struct feeder *feeder)
{
    const struct header *header = feeder->setup.header;
    const struct plan *plan = feeder->setup.plan;
    for (size_t i = 0; i < header->events.count && plan->events.count < WIRE_MAX_EVENTS; i++)
        if (describe_takes_samples(&header->events.items[i].attr))
            list_event(feeder, i);
    if (plan->events.count == 0)
        list_event(feeder, 0);
}

/* Returns the plan's index for one of the header's events, adding the event if necessary.
 *
 * An event can be missing from the plan because a pipe announced it late, or because a wildcard
 * matched more tracepoints than one batch can hold. A batch can hold only the events that the plan
 * had when the batch began, so adding an event ends the current batch. */
static uint32_t find_or_add_event(struct feeder *feeder, uint32_t event)
{
    struct plan *plan = feeder->setup.plan;
    if (*position_of(feeder, event) != 0)
        return *position_of(feeder, event) - 1;
    if (plan->events.count == WIRE_MAX_EVENTS) {
        flush_all(feeder);
        ARRAY_EACH (listed, plan->events)
            free(listed->name);
        plan->events.count = feeder->positions.count = 0;
    }
    list_event(feeder, event);
    flush(feeder);
    return *position_of(feeder, event) - 1;
}

static void set_process_name(struct feeder *feeder, uint32_t pid, const char *name)
{
    struct record record = {.type = PERF_RECORD_COMM, .pid = pid, .tid = pid, .comm = name};
    pipeline_add_metadata(feeder->pipeline, &record);
}

struct feeder *feeder_create(const struct feeder_setup *setup)
{
    struct feeder *feeder = NEW(struct feeder);
    *feeder = (struct feeder){.setup = *setup, .hash = XXH3_createState()};
    hash_identity(feeder);
    list_sampling_events(feeder);
    /* The pipeline starts at time 0, because that is the time of the records that perf synthesizes
     * for processes that were already running. */
    feeder->pipeline = pipeline_create(&(struct pipeline_setup){
        .plan = setup->plan,
        .system = &setup->system->interface,
        .binaries = setup->binaries,
        .wall_offset_ns = setup->wall_offset_ns,
        .deliver = deliver,
        .context = feeder,
    });
    set_process_name(feeder, 0, "swapper");
    set_process_name(feeder, UINT32_MAX, "[unknown]");
    return feeder;
}

void feeder_destroy(struct feeder *feeder)
{
    if (!feeder)
        return;
    pipeline_destroy(feeder->pipeline);
    XXH3_freeState(feeder->hash);
    ARRAY_FREE(feeder->positions);
    free(feeder);
}

/* Starts a new batch at time_ns if there has been no sample yet, or if BATCH_SPAN_NS has passed
 * since the last such start. Otherwise each batch starts where the previous one ended. */
static void move_to(struct feeder *feeder, uint64_t time_ns)
{
    if (feeder->has_seen_sample && time_ns - MIN(time_ns, feeder->start_ns) < BATCH_SPAN_NS)
        return;
    if (feeder->has_seen_sample)
        flush_all(feeder);
    feeder->start_ns = MAX(feeder->start_ns, time_ns);
    pipeline_skip_to(feeder->pipeline, time_ns);
}

/* Fills in the thread and the period if the recording did not include them in its samples. */
static void complete_sample(const struct perf_event_attr *attr, struct record *record)
{
    struct record_sample *sample = &record->sample;
    if (!(attr->sample_type & PERF_SAMPLE_TID))
        record->pid = record->tid = UINT32_MAX;
    if (!(attr->sample_type & PERF_SAMPLE_PERIOD) && attr->freq && attr->sample_freq &&
        event_is_clock(attr))
        sample->period = NS_PER_S / attr->sample_freq;
}

static void add_sample(struct feeder *feeder, const struct sorted_record *sorted,
                       struct record *record)
{
    if (feeder->sample_count == BATCH_SAMPLES || feeder->record_bytes >= BATCH_RECORD_BYTES)
        flush(feeder);
    uint32_t event = find_or_add_event(feeder, sorted->event);
    XXH3_128bits_update(feeder->hash, sorted->bytes.at,
                        MIN(sorted->bytes.left, HASHED_SAMPLE_BYTES));
    complete_sample(&feeder->setup.plan->events.items[event].attr, record);
    pipeline_add_sample(feeder->pipeline, event, record);
    feeder->has_seen_sample = true;
    feeder->sample_count++;
    feeder->record_bytes += sorted->bytes.left;
}

/* Events share their rings, so a loss may be reported by an event that takes no samples. Such a
 * loss is counted under the plan's first event. */
static void count_lost(struct feeder *feeder, uint32_t event, enum loss_reason reason,
                       uint64_t count)
{
    if (count == 0)
        return;
    uint32_t position = *position_of(feeder, event);
    pipeline_add_lost(feeder->pipeline, position ? position - 1 : 0, reason, count);
}

/* Counts a loss, of which there are three kinds. A LOST record means that a ring was full. A
 * LOST_SAMPLES record with a time means that the hardware dropped samples. A LOST_SAMPLES record
 * without a time is perf's closing total of ring losses, which includes those that LOST records
 * have already reported. */
static void add_loss(struct feeder *feeder, const struct sorted_record *sorted,
                     const struct record *record)
{
    struct cursor bytes = sorted->bytes;
    uint64_t count = MIN(record->lost_count, UINT32_MAX);
    if (cursor_u32(&bytes) == PERF_RECORD_LOST) {
        feeder->ring_losses += count;
        count_lost(feeder, sorted->event, LOSS_RING_FULL, count);
    } else if (record->time_ns != 0) {
        count_lost(feeder, sorted->event, LOSS_HARDWARE, count);
    } else if (!(record->misc & MISC_FILTERED_BY_BPF)) {
        feeder->total_losses += count;
        feeder->total_event = sorted->event;
    }
}

/* Returns whether perf synthesized this fork for a process that was already running. Such a process
 * must not inherit its parent's mappings, because it may have called exec since. */
static bool is_synthesized_fork(const struct record *record)
{
    return record->type == PERF_RECORD_FORK && record->pid != record->parent.pid &&
           ((record->misc & PERF_RECORD_MISC_FORK_EXEC) || record->time_ns == 0);
}

static bool add_metadata(struct feeder *feeder, struct record *record, uint64_t time_ns,
                         struct error *err)
{
    struct recorded_system *system = feeder->setup.system;
    unsigned mode = record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
    if (mode == PERF_RECORD_MISC_GUEST_KERNEL || mode == PERF_RECORD_MISC_GUEST_USER ||
        is_synthesized_fork(record))
        return true;
    if (record->type == PERF_RECORD_MMAP && mode == PERF_RECORD_MISC_KERNEL)
        return recorded_kernel_map(system->kernel, &record->mapping, err);
    if (record->type != PERF_RECORD_KSYMBOL && (record->pid == 0 || record->pid == UINT32_MAX))
        return true;
    if (record->type == PERF_RECORD_MMAP)
        recorded_system_identify(system, &record->mapping);
    record->time_ns = time_ns;
    pipeline_add_metadata(feeder->pipeline, record);
    pipeline_advance(feeder->pipeline, time_ns);
    return true;
}

bool feeder_add(struct feeder *feeder, const struct sorted_record *sorted, struct error *err)
{
    struct record record;
    if (!record_parse(&feeder->setup.header->events.items[sorted->event].attr, sorted->bytes,
                      &record))
        return true;
    move_to(feeder, sorted->time_ns);
    if (record.type == PERF_RECORD_SAMPLE) {
        record.time_ns = sorted->time_ns;
        add_sample(feeder, sorted, &record);
    } else if (record.type == RECORD_CALLCHAIN_DEFERRED) {
        feeder->record_bytes += sorted->bytes.left;
        pipeline_add_deferred(feeder->pipeline, &record);
    } else if (record.type == PERF_RECORD_LOST) {
        add_loss(feeder, sorted, &record);
    } else {
        return add_metadata(feeder, &record, sorted->time_ns, err);
    }
    return true;
}

void feeder_finish(struct feeder *feeder, uint64_t malformed_count)
{
    count_lost(feeder, feeder->total_event, LOSS_RING_FULL,
               feeder->total_losses - MIN(feeder->total_losses, feeder->ring_losses));
    count_lost(feeder, 0, LOSS_MALFORMED, malformed_count);
    flush_all(feeder);
}

struct pipeline_totals feeder_totals(const struct feeder *feeder)
{
    return pipeline_totals(feeder->pipeline);
}
