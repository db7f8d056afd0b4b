/* What is sampled and where: the part of a batch that is the same in all of a run's batches. */
#pragma once
#include <linux/perf_event.h>

#include "agent/pipeline/labels.h"
#include "shared/wire.h"

struct profile_event {
    char *name;
    enum wire_method method;
    struct perf_event_attr attr; /* As its records were written. */
};

/* Owns its strings. */
struct profile {
    char *host, *arch, *kernel, *cpu_model;
    unsigned cpu_count;
    struct labels labels;
    ARRAY(struct profile_event) events;
    bool keeps_raw_stacks;
};

/* Fills in this machine's details, and its name unless there is one. */
void profile_describe_this_host(struct profile *profile);
void profile_deinit(struct profile *profile);
