/* The health of a fleet and of what it stored. */
#pragma once
#include <jansson.h>

#include "collector/table/table.h"

/* Work that the collector has accepted and not finished. */
struct pending_work {
    int64_t parked_batches;
    int64_t pending_binaries;
    int64_t unnamed_binaries; /* They have a file, and locations that wait for their names. */
    int64_t sought_binaries;  /* Some source of files has yet to be tried for them. */
    /* These are 0 unless the collector forwards to ClickHouse. */
    int64_t unsent_parts;  /* Batches' coverage of a bucket, and binaries with new names. */
    int64_t failing_sends; /* 1 if the last try failed. */
    int64_t dropped_unsent_samples; /* Ever; this is no work. */
    bool has_collector;             /* To do it. Only sources set this. */
};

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
    char *forwarding_error; /* NULL unless forwarding to ClickHouse is failing. */
};

void status_add_columns(struct status *status);
int64_t status_silent_hosts(const struct status *status);
int64_t status_lost_samples(const struct status *status);
void status_deinit(struct status *status);

/* Pending work as the HTTP API shows it. */
json_t *pending_to_json(const struct pending_work *pending);
bool pending_from_json(const json_t *object, struct pending_work *pending);
