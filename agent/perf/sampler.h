/* The sampler is the thread that moves records from the rings into the pipeline. No other thread
 * may use the pipeline from sampler_start until sampler_stop returns. */
#pragma once
#include "agent/model/boost_queue.h"
#include "agent/perf/streams.h"
#include "agent/pipeline/pipeline.h"

struct sampler;

/* Reads the target's existing processes from /proc, enables the events, and starts the thread.
 * Borrows the first four. Set reads_environments if labels come from process environments:
 * the sampler then never delays reading about a new process. */
struct sampler *sampler_start(struct streams *streams, struct pipeline *pipeline,
                              struct runtimes *runtimes, struct boost_queue *boosts,
                              bool reads_environments, struct error *err);

/* Disables the events, drains their last records, and frees the sampler. Accepts NULL. */
void sampler_stop(struct sampler *sampler);

/* Returns the offset that converts the time of a live record to Unix time. */
int64_t sampler_wall_offset_ns(void);
