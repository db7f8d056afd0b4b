/* Asks a source for its spans, which say when each host was sampled under which labels. */
#pragma once
#include "collector/profile/sampled_time.h"

struct span_request {
    const char *event;     /* NULL selects all events. */
    struct interval range; /* Spans that overlap it are visited whole, in any order. */
    bool includes_processes;
    /* The span's strings are valid only during the call. */
    void (*visit)(void *context, const struct span *span);
    void *context;
    const struct snapshot *snapshot; /* If not NULL, the time of later samples is left out. */
};
