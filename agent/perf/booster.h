/* Runs the boosts that a collector has asked for: it decides what the agent can grant, starts and
 * stops the boost streams, and says which samples to keep. Only the sampler thread uses it. */
#pragma once
#include "agent/model/boost_queue.h"
#include "agent/perf/churn.h"
#include "agent/pipeline/pipeline.h"

struct booster;

/* Borrows all arguments. */
struct booster *booster_create(struct streams *streams, struct pipeline *pipeline,
                               struct boost_queue *queue);
void booster_destroy(struct booster *booster);

/* Takes new boosts, ends old ones, and answers. Call it after each drain of the rings, with the
 * time up to which they were drained. `walk_ns` is what reading a runtime's frames adds to a
 * sample. Returns whether rings have been added or removed. */
bool booster_update(struct booster *booster, uint64_t drained_ns, uint64_t walk_ns);
/* Returns the time until booster_update is due, or INT_MAX. */
int booster_wait_ms(const struct booster *booster);

enum boost_verdict {
    SAMPLE_NOT_BOOSTED, /* Treat it as if there were no boost. */
    SAMPLE_KEPT,        /* Its weight has been set. */
    SAMPLE_DISCARDED,
};

/* Judges a sample of any of an event's streams. Samples must come in time order. */
enum boost_verdict booster_judge_sample(struct booster *booster, const struct stream *stream,
                                        struct record *record, struct fine_sample fine);
/* Call this for a LOST or THROTTLE record of a boost stream. It reports the losses itself. */
void booster_note_overload(struct booster *booster, struct stream *stream, uint64_t lost_records);
/* Stops the boost streams and reports their last losses. Call it after the last drain. */
void booster_finish(struct booster *booster);
