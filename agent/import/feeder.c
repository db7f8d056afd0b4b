#include "agent/import/feeder.h"

#include <xxhash.h>

#include "agent/import/describe.h"
#include "agent/perf/event_spec.h"
#include "shared/base/clock.h"

/* These keep a batch within the wire format's limits. Changing them, or what is hashed, makes
 * recordings that were imported before look new. */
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
    XXH3_state_t *hash;
    ARRAY(uint32_t) positions; /* Of the header's events among the plan's, + 1. */
    bool has_had_sample;

    /* Of the batch being filled. */
    uint64_t start_ns;
    size_t sample_count, record_bytes;

    uint64_t ring_losses, summed_losses;
    uint32_t summed_event;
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
    /* No more of them than every build of ours knows. */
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
    recorded_system_review(feeder->setup.system, batch);
    feeder->setup.deliver(feeder->setup.context, batch);
}

static void flush(struct feeder *feeder)
{
    pipeline_flush(feeder->pipeline);
    feeder->sample_count = feeder->record_bytes = 0;
}

/* Also the samples that still wait for their user frames. */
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

/* An event may be announced late, and a wildcard may name more tracepoints than a batch can. A
 * batch has room only for the events that were listed when it began. */
static uint32_t require_event(struct feeder *feeder, uint32_t event)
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

static void name_pid(struct feeder *feeder, uint32_t pid, const char *name)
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
    /* Time starts at 0, where the records lie that perf made up for what ran before it. */
    feeder->pipeline = pipeline_create(&(struct pipeline_setup){
        .plan = setup->plan,
        .system = &setup->system->interface,
        .binaries = setup->binaries,
        .wall_offset_ns = setup->wall_offset_ns,
        .deliver = deliver,
        .context = feeder,
    });
    name_pid(feeder, 0, "swapper");
    name_pid(feeder, UINT32_MAX, "[unknown]");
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

/* Batches cover the time from the first sample on, but for gaps of more than their span. */
static void move_to(struct feeder *feeder, uint64_t time_ns)
{
    if (feeder->has_had_sample && time_ns - MIN(time_ns, feeder->start_ns) < BATCH_SPAN_NS)
        return;
    if (feeder->has_had_sample)
        flush_all(feeder);
    feeder->start_ns = MAX(feeder->start_ns, time_ns);
    pipeline_skip_to(feeder->pipeline, time_ns);
}

static unsigned mode_of(const struct record *record)
{
    return record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
}

static bool is_from_guest(const struct record *record)
{
    return mode_of(record) == PERF_RECORD_MISC_GUEST_KERNEL ||
           mode_of(record) == PERF_RECORD_MISC_GUEST_USER;
}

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
    uint32_t event = require_event(feeder, sorted->event);
    XXH3_128bits_update(feeder->hash, sorted->bytes.at,
                        MIN(sorted->bytes.left, HASHED_SAMPLE_BYTES));
    complete_sample(&feeder->setup.plan->events.items[event].attr, record);
    pipeline_add_sample(feeder->pipeline, event, record);
    feeder->has_had_sample = true;
    feeder->sample_count++;
    feeder->record_bytes += sorted->bytes.left;
}

/* Events share their buffers, so a loss may be reported by one that takes no samples. */
static void count_lost(struct feeder *feeder, uint32_t event, enum loss_reason reason,
                       uint64_t count)
{
    if (count > 0)
        pipeline_add_lost(feeder->pipeline, MAX(*position_of(feeder, event), 1) - 1, reason, count);
}

/* LOST says that a buffer was full. LOST_SAMPLES from the kernel says that the hardware dropped
 * some; without a time, it is perf's closing sum of what LOST has said or had no chance to. */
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
        feeder->summed_losses += count;
        feeder->summed_event = sorted->event;
    }
}

/* perf describes a process that ran before it as forked, but it has not kept its parent's code. */
static bool is_made_up_fork(const struct record *record)
{
    return record->type == PERF_RECORD_FORK && record->pid != record->parent.pid &&
           ((record->misc & PERF_RECORD_MISC_FORK_EXEC) || record->time_ns == 0);
}

static bool add_metadata(struct feeder *feeder, struct record *record, uint64_t time_ns,
                         struct error *err)
{
    struct recorded_system *system = feeder->setup.system;
    if (is_from_guest(record) || is_made_up_fork(record))
        return true;
    if (record->type == PERF_RECORD_MMAP && mode_of(record) == PERF_RECORD_MISC_KERNEL)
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
    count_lost(feeder, feeder->summed_event, LOSS_RING_FULL,
               feeder->summed_losses - MIN(feeder->summed_losses, feeder->ring_losses));
    count_lost(feeder, 0, LOSS_MALFORMED, malformed_count);
    flush_all(feeder);
}

struct pipeline_totals feeder_totals(const struct feeder *feeder)
{
    return pipeline_totals(feeder->pipeline);
}
