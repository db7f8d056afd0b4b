#include "collector/model/sample.h"

struct interval sample_batch_interval(const struct sample_batch *batch)
{
    int64_t start_time = sample_clamp_time(batch->start_time);
    return (struct interval){start_time * 1000 + batch->head_ms,
                             (start_time + batch->seconds) * 1000 - batch->tail_ms};
}

struct interval sample_batch_second(const struct sample_batch *batch, uint32_t second)
{
    int64_t start_ms = (sample_clamp_time(batch->start_time) + second) * 1000;
    return interval_intersect(sample_batch_interval(batch),
                              (struct interval){start_ms, start_ms + 1000});
}

struct sample_batch sample_batch_empty_copy(const struct sample_batch *batch)
{
    struct sample_batch copy = *batch;
    memset(&copy.samples, 0, sizeof copy.samples);
    memset(&copy.stacks, 0, sizeof copy.stacks);
    memset(&copy.losses, 0, sizeof copy.losses);
    return copy;
}

void sample_batch_free_copy(struct sample_batch *copy)
{
    ARRAY_FREE(copy->samples);
    ARRAY_FREE(copy->stacks);
    ARRAY_FREE(copy->losses);
}
