/* The health of a fleet and of what it stored. */
#pragma once
#include "collector/query/table.h"

enum status_section {
    STATUS_HOSTS,
    STATUS_LOSSES,
    STATUS_STACKS, /* Samples by how their stacks were made and why they end. */
    STATUS_BINARIES,
    STATUS_PENDING,
    STATUS_SECTION_COUNT,
};

extern const char *const status_section_names[STATUS_SECTION_COUNT];

struct status_request {
    int64_t losses_since;  /* Unix seconds. */
    int64_t silent_before; /* A live host last seen before this is silent. */
};

struct status {
    struct table sections[STATUS_SECTION_COUNT];
    int64_t silent_hosts, lost_samples;
};

void status_deinit(struct status *status);
