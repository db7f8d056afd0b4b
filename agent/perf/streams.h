/* Opens the kernel events and ring buffers that a plan needs.
 *
 * A stream is one perf_event_attr, opened on every CPU (and on every thread, if the target is a set
 * of processes), with one ring on each CPU. Every event in the plan has a stream. In addition:
 *
 *   - An event with a rate budget has a second, exact stream. See budgets.h.
 *   - An inherited clock event has fine streams, with shorter periods. See churn.c.
 *   - An event that can be boosted has boost streams, which have rings only while they run. See
 *     booster.c.
 *   - offcpu has streams for its stacks, context switches and wake-ups. Some of them share rings.
 *   - Deferred callchains have their own stream, so that a record lost from an event's ring is
 *     always a sample.
 *   - The metadata stream carries mappings, names, forks and exits. It is separate so that large
 *     samples cannot crowd these records out.
 *   - The names of BPF programs have a stream that writes to the metadata stream's rings. */
#pragma once
#include "agent/perf/perf_open.h"
#include "agent/perf/ring.h"

#define FINE_STREAMS 3 /* The most that one event has. */

/* An open perf event, which writes to the stream's ring on one CPU. */
struct stream_writer {
    int fd, cpu;
    int walker_fd; /* An event in the same group that only runs the walker, or -1. */
};

enum stream_kind {
    STREAM_PLAIN,
    STREAM_SWITCH_STACKS, /* This kind and the next two belong to offcpu. */
    STREAM_SWITCHES,
    STREAM_WAKEUPS,
};

struct stream {
    const struct plan_event *event; /* NULL for the streams that take no samples. */
    struct perf_event_attr attr;
    enum stream_kind kind;
    /* The stream has no rings of its own, and writes to those of the stream at owner_index. */
    bool shares_rings;
    bool is_standby; /* It stays disabled until the sampler needs its period. */
    size_t owner_index;
    ARRAY(struct ring) rings;
    size_t ring_bytes;
    ARRAY(struct stream_writer) writers;
    uint32_t event_index;
    bool is_exact; /* It is the period-1 stream of an event that also has a rate-limited one. */
    bool is_fine, is_boost;
    bool lacks_output; /* It is a fine or boost stream that is not connected to rings. */
    bool is_muted;     /* The sampler discards the stream's samples. */
    bool is_enabled;
    bool lacks_walker;      /* It could not be attached to some writer, and that has been logged. */
    uint64_t reported_lost; /* The number of lost records that LOST records have reported. */
    uint64_t closed_lost;   /* The number of records lost by writers that have since been closed. */
    uint64_t total_weight;  /* The sum of the periods of all samples, including discarded ones. */
};

struct streams {
    /* The first streams correspond to the plan's events, in order. The metadata stream is last. */
    ARRAY(struct stream) all;
    const struct plan *plan;
    const struct target *target;
    int walker_fd; /* The BPF program that copies the frames of interpreters, or -1. Borrowed. */
    struct map cpu_generations; /* Tells which CPUs have come online. See cpus_list_new. */
    bool has_warned;            /* A warning about a CPU that cannot be sampled has been logged. */
};

/* Raises the soft limits on open files and locked memory. Fork a command before calling this. */
void streams_raise_limits(void);

/* Opens all events in a disabled state. Events on a command enable themselves when it calls exec.
 * The plan's events are first adapted to the kernel with perf_adapt_event. If the rings turn out
 * too small, samples copy less of the stack than the plan asks. Borrows the plan and the target. */
bool streams_open(struct streams *streams, struct plan *plan, const struct target *target,
                  const struct perf_features *features, int walker_fd, struct error *err);
void streams_deinit(struct streams *streams);

/* Starts sampling the CPUs that have come online, and returns whether there were any. If so, rings
 * may have been added, and pointers to rings are no longer valid. */
bool streams_follow_cpus(struct streams *streams);

/* Gives a fine stream rings to write to, unless it has them. It gets its own if those of its
 * event's ordinary stream are too small and larger ones can be mapped. Returns how many nanoseconds
 * of its samples each ring holds. */
uint64_t streams_connect_fine(struct streams *streams, struct stream *fine);

/* Returns the ordinary rate of the plan's event at index, or 0 if a boost cannot raise it. */
uint64_t streams_boostable_hz(const struct plan *plan, uint32_t index);
bool streams_can_boost(const struct streams *streams);
/* Returns the event's boost stream that best serves wanted_hz without exceeding most_hz, or NULL.
 * Sets *hz to the rate that it would have. */
struct stream *streams_choose_boost(struct streams *streams, uint32_t event_index,
                                    uint64_t wanted_hz, uint64_t most_hz, uint64_t *hz);
/* Gives a boost stream rings, and enables it at the rate that streams_choose_boost has set. */
bool streams_start_boost(struct streams *streams, struct stream *stream, uint64_t hz,
                         struct error *err);
/* Unmaps the rings of a boost stream that has been disabled and drained. */
void streams_release_boost(struct stream *stream);

static inline struct stream *streams_metadata(const struct streams *streams)
{
    return &streams->all.items[streams->all.count - 1];
}

/* Returns whether the stream records whole CPUs, whatever the target is. Wake-ups do, because the
 * kernel attributes a wake-up to the waker, which can be any task or an interrupt. The pipeline
 * discards the wake-ups of threads outside the target. */
static inline bool stream_ignores_target(const struct stream *stream)
{
    return stream->kind == STREAM_WAKEUPS;
}

/* A thread that is being created during this call can inherit the former state, and pass it on to
 * the threads that it creates. So callers repeat the call after each of the next few drains. */
#define STREAM_ENABLE_REPEATS 3
void stream_set_enabled(struct stream *stream, bool is_enabled);
/* Returns how many records the stream has lost in total, or 0 if the kernel cannot report that. */
uint64_t stream_read_lost(const struct stream *stream);

/* Returns the size for each ring of an event, which is at most budget_bytes. */
size_t stream_ring_bytes(const struct perf_event_attr *attr, size_t budget_bytes);
/* Returns how many bytes may accumulate in a ring before the kernel wakes the sampler. */
size_t stream_wake_bytes(const struct perf_event_attr *attr, size_t ring_bytes);
