/* The kernel's side of sampling: rings, and the events that fill them.
 *
 * Each of the plan's events is a stream with a ring on every CPU. One more stream carries
 * mappings, names, forks and exits, so that bulky samples cannot crowd those out.
 * Deferred callchains have a stream too, so that all that an event's ring loses is samples.
 * offcpu has several, some of which write to another's rings. */
#pragma once
#include "agent/perf/cpus.h"
#include "agent/perf/perf_open.h"
#include "agent/perf/ring.h"

/* An event that writes to the stream's ring on that CPU. */
struct stream_writer {
    int fd, cpu;
};

enum stream_kind {
    STREAM_PLAIN,
    /* Those of offcpu. */
    STREAM_SWITCH_STACKS,
    STREAM_SWITCHES,
    STREAM_WAKEUPS,
};

struct stream {
    const struct plan_event *event; /* NULL for deferred callchains and the metadata. */
    struct perf_event_attr attr;
    enum stream_kind kind;
    bool is_guest;   /* It has no rings, and writes to those of the stream at host_index. */
    bool is_standby; /* It starts disabled. */
    size_t host_index;
    ARRAY(struct ring) rings;
    size_t ring_bytes;
    ARRAY(struct stream_writer) writers;
    uint32_t event_index;
    bool is_exact_twin; /* The second stream of an event with a rate budget. */
    bool is_muted;      /* Its samples are discarded. */
    bool is_enabled;
    uint64_t reported_lost;
    uint64_t closed_lost;  /* By the writers that have been replaced. */
    uint64_t total_weight; /* Of all samples read. */
};

struct streams {
    ARRAY(struct stream) all; /* In the order of the plan's events; the metadata is last. */
    const struct target *target;
    struct cpu_watch cpu_watch;
    bool has_complained; /* Of a CPU that cannot be sampled. */
};

/* Lifts the soft limits on open files and locked memory. A command is forked before this. */
void streams_raise_limits(void);

/* Opens all events, disabled; those on a command enable themselves at its exec. If the rings are
 * too small for the stack copies that the plan asks for, the copies shrink. The events
 * are settled (perf_settle_event). Borrows the plan and the target. */
bool streams_open(struct streams *streams, struct plan *plan, const struct target *target,
                  const struct perf_features *features, struct error *err);
void streams_deinit(struct streams *streams);

/* Extends sampling to the CPUs that have come online. True if there were any; rings may then have
 * moved, and been added. */
bool streams_follow_cpus(struct streams *streams);

static inline struct stream *streams_metadata(const struct streams *streams)
{
    return &streams->all.items[streams->all.count - 1];
}

/* A wake-up happens in the waker, which may be any task or an interrupt. So they are recorded on
 * whole CPUs, and those of other threads than the target's are discarded. */
static inline bool stream_ignores_target(const struct stream *stream)
{
    return stream->kind == STREAM_WAKEUPS;
}

void stream_set_enabled(struct stream *stream, bool is_enabled);
/* All the records that it has ever lost, or 0 if the kernel does not tell. */
uint64_t stream_read_lost(const struct stream *stream);

/* The size wanted for one ring of an event, with a budget for each ring. */
size_t stream_ring_bytes(const struct perf_event_attr *attr, size_t budget_bytes);
/* How much may gather in such a ring before the sampler is woken. */
size_t stream_wake_bytes(const struct perf_event_attr *attr, size_t ring_bytes);
