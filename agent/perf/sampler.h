/* The thread that drains the rings into the pipeline. The pipeline is that thread's alone from
 * sampler_start until sampler_stop returns. */
#pragma once
#include "agent/perf/streams.h"
#include "agent/pipeline/pipeline.h"

struct sampler;

/* Borrows streams and pipeline, and reads the target's processes before it returns. */
struct sampler *sampler_start(struct streams *streams, struct pipeline *pipeline,
                              const struct target *target, bool reads_environments,
                              struct error *err);

/* Stops the events, hands the pipeline all that they wrote, and frees the sampler. Accepts NULL. */
void sampler_stop(struct sampler *sampler);

/* Added to the time of a live record, it gives Unix time. */
int64_t sampler_wall_offset_ns(void);
