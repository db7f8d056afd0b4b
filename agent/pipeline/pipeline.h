/* Turns perf records into sealed batches. The records may come from live rings or from a recording.
 *
 *   mappings, forks, execs, exits -> tracker, which knows each process at a sample's time
 *
 *   samples  -> runtimes -> deferred -> scrub ---> batch_writer -> deliver
 *   switches -> offcpu, which scrubs its stacks ----^
 *
 * The pipeline's clock is the time of the records, and it moves only when the caller adds a record
 * or advances it. One thread at a time. */
#pragma once
#include "agent/encode/origins.h"
#include "agent/model/plan.h"
#include "agent/runtimes/runtimes.h"

/* The pipeline borrows everything that this struct points to. */
struct pipeline_setup {
    const struct plan *plan;
    struct system *system;
    struct binaries *binaries;
    struct origins *origins;   /* NULL unless the samples are imported. */
    struct runtimes *runtimes; /* NULL if they are. */
    uint64_t start_ns;
    int64_t wall_offset_ns;   /* Adding this to a record's time gives Unix time. */
    int64_t flush_interval_s; /* The longest time that a batch covers. */
    void (*deliver)(void *context, struct batch *batch); /* Takes ownership of the batch. */
    void *context;
};

struct pipeline_totals {
    uint64_t samples; /* Includes the lost samples. */
    uint64_t lost;
};

struct pipeline *pipeline_create(const struct pipeline_setup *setup);
void pipeline_destroy(struct pipeline *pipeline); /* Accepts NULL. */
DEFINE_OWNED(pipeline)

/* Reads the threads and mappings of a process that started before sampling began, from /proc. */
void pipeline_load_process(struct pipeline *pipeline, uint32_t pid);

/* Adds a mapping, name, fork, exit or kernel symbol record, or a LOST record which says that some
 * of those are missing. Other records are ignored. These records may come in any order, but each
 * must come before any sample with a later time. */
void pipeline_add_metadata(struct pipeline *pipeline, const struct record *record);

/* Adds a sample. Samples must come in time order. event is an index into the plan's events. */
void pipeline_add_sample(struct pipeline *pipeline, uint32_t event, const struct record *record);
/* Returns the process of a sample, or NULL, without adding the sample. It must come in time order
 * with the others. The result is valid until the next call to the pipeline. */
const struct process *pipeline_find_process(struct pipeline *pipeline, const struct record *record);
/* Says that the open batch has samples that a boost took at this rate. */
void pipeline_note_boosted_rate(struct pipeline *pipeline, uint32_t event, uint32_t hz);
/* Adds a THROTTLE or UNTHROTTLE record. These records must come in time order with the samples. */
void pipeline_add_throttling(struct pipeline *pipeline, uint32_t event,
                             const struct record *record);
/* Adds a deferred user callchain. These records must come in time order with the samples. */
void pipeline_add_deferred(struct pipeline *pipeline, const struct record *record);
/* Adds the samples that still wait for a deferred callchain, and all pending off-CPU time and
 * throttled time, to the current batch. Call this after the last record. */
void pipeline_release_held(struct pipeline *pipeline);
void pipeline_add_lost(struct pipeline *pipeline, uint32_t event, enum loss_reason reason,
                       uint64_t count);

/* These functions need a plan with the offcpu event, whose stacks are added as ordinary samples.
 * pipeline_add_scheduling takes switches, wake-ups, forks and exits, in time order with the
 * samples. A LOST record, which may come early, means that such records are missing up to its time.
 * For the other two functions, see offcpu_adopt and offcpu_inspect. */
void pipeline_add_scheduling(struct pipeline *pipeline, const struct record *record);
void pipeline_adopt_thread(struct pipeline *pipeline, uint32_t pid, uint32_t tid, uint64_t time_ns);
void pipeline_inspect_waits(struct pipeline *pipeline);

/* Tells the pipeline that it has every record up to this time. Delivers the finished batches. */
void pipeline_advance(struct pipeline *pipeline, uint64_t time_ns);
/* Returns the time until the next batch is due. The result is not positive while a finished batch
 * waits for a file's hash, and the caller should then call pipeline_advance again soon. */
int64_t pipeline_batch_left_ms(const struct pipeline *pipeline);
/* Returns the time until the pipeline should be advanced for another reason than a batch. */
int64_t pipeline_idle_left_ms(const struct pipeline *pipeline);
/* Moves the start of the current batch, which must have no samples, forward to this time. */
void pipeline_skip_to(struct pipeline *pipeline, uint64_t time_ns);
/* Updates the offset of the wall clock. If the clock was stepped, a new batch starts. */
void pipeline_set_wall_offset(struct pipeline *pipeline, int64_t wall_offset_ns);
/* Delivers the current batch now, even if it is empty. This waits for any files that are still
 * being hashed, so a live sampler must have stopped first. */
void pipeline_flush(struct pipeline *pipeline);
/* Flushes a batch which tells the collector that the agent has finished and has not died. */
void pipeline_finish(struct pipeline *pipeline);

struct pipeline_totals pipeline_totals(const struct pipeline *pipeline);
const struct tracker *pipeline_tracker(const struct pipeline *pipeline);
