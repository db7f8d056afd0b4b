/* Turns perf records into sealed batches, whatever their source:
 *
 *     record_parse -> tracker -> deferred -> scrubber and sample_encoder -> batch_writer -> deliver
 *
 * The records of offcpu pass through offcpu.h in place of deferred.h.
 * Time is that of the records, and moves only when the source says so. One thread at a time. */
#pragma once
#include "agent/encode/batch.h"
#include "agent/model/plan.h"
#include "agent/model/record.h"

/* The pipeline borrows all that this points to. */
struct pipeline_setup {
    const struct plan *plan;
    struct system *system;
    struct binaries *binaries;
    uint64_t start_ns;
    int64_t wall_offset_ns;   /* Added to a record's time, it gives Unix time. */
    int64_t flush_interval_s; /* The most that a batch covers; the first ones are shorter. */
    void (*deliver)(void *context, struct batch *batch); /* Takes the batch over. */
    void *context;
};

struct pipeline_totals {
    uint64_t samples; /* The lost ones included. */
    uint64_t lost;
};

struct pipeline;

struct pipeline *pipeline_create(const struct pipeline_setup *setup);
void pipeline_destroy(struct pipeline *pipeline); /* Accepts NULL. */
DEFINE_OWNED(pipeline)

/* Asks the system about a process that ran before sampling began. */
void pipeline_load_process(struct pipeline *pipeline, uint32_t pid);

/* Takes a mapping, name, fork or exit record, or a LOST record that stands for some of those, and
 * ignores others. They may come in any order, but before the samples that follow them in time. */
void pipeline_add_metadata(struct pipeline *pipeline, const struct record *record);

/* Samples come in time order. event is an index into the plan's events. */
void pipeline_add_sample(struct pipeline *pipeline, uint32_t event, const struct record *record);
/* Takes a deferred user callchain, in time order with the samples. */
void pipeline_add_deferred(struct pipeline *pipeline, const struct record *record);
/* Stops waiting for those and for the ends of waits, after the last record. */
void pipeline_release_held(struct pipeline *pipeline);
void pipeline_add_lost(struct pipeline *pipeline, uint32_t event, enum loss_reason reason,
                       uint64_t count);

/* These need a plan with offcpu, whose stacks come as samples. The first takes the other records
 * of that event, in time order with the samples: a switch, wake-up, fork or exit, or a LOST record
 * that stands for those up to its own time, and may come early. The others are as in offcpu.h. */
void pipeline_add_scheduling(struct pipeline *pipeline, const struct record *record);
void pipeline_adopt_thread(struct pipeline *pipeline, uint32_t pid, uint32_t tid, uint64_t time_ns);
void pipeline_inspect_waits(struct pipeline *pipeline);

/* Says that every record up to that time has been added, and delivers a batch if one is due. */
void pipeline_advance(struct pipeline *pipeline, uint64_t time_ns);
/* From that time until the batch is due. Not positive while it waits for a binary's id. */
int64_t pipeline_batch_left_ms(const struct pipeline *pipeline);
/* Lets the current batch, which must have no samples, start at that time. */
void pipeline_skip_to(struct pipeline *pipeline, uint64_t time_ns);
/* Follows a change of the wall clock. */
void pipeline_set_wall_offset(struct pipeline *pipeline, int64_t wall_offset_ns);
/* Delivers the current batch now, even if it is empty. */
void pipeline_flush(struct pipeline *pipeline);

struct pipeline_totals pipeline_totals(const struct pipeline *pipeline);
