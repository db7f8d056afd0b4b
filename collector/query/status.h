/* The health of a fleet and of what it stored. */
#pragma once
#include <jansson.h>

#include "collector/query/table.h"
#include "collector/store/database.h"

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
json_t *pending_to_json(const struct database_pending *pending);
bool pending_from_json(const json_t *object, struct database_pending *pending);
