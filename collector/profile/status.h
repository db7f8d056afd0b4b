/* The reports that describe a store and not a profile: `farstack status`, and the list of binaries.
 *
 * A source supplies unordered facts (source.h). This module turns them into tables, so that the
 * columns, their order and their meaning are the same for every source. */
#pragma once
#include <jansson.h>

#include "collector/profile/runtime_groups.h"
#include "collector/table/table.h"

struct binary_list;
struct source;

/* Work that a collector has accepted and not yet finished. */
struct pending_work {
    int64_t parked_batches;      /* Batches that cannot be unwound until a binary arrives. */
    int64_t pending_binaries;    /* Binaries whose code may still be fetched. */
    int64_t unnamed_binaries;    /* Binaries that have a file, and locations still to be named. */
    int64_t binaries_to_look_up; /* Binaries whose files are still being searched for. */
    /* The backlog for ClickHouse, or 0 if the collector does not forward. It counts the unsent
     * chunks of up to 64 rows of samples, and the binaries with unsent function names. */
    int64_t unsent_parts;
    int64_t failing_sends; /* 1 if the last attempt to forward failed, and otherwise 0. */
    /* How many samples were ever deleted before they were forwarded. This is a running total, so
     * nobody should wait for it to reach 0. */
    int64_t dropped_unsent_samples;
    /* Each change to the samples or their names has a number. The hot_ views include the changes up
     * to the second of these. */
    int64_t last_change, summarized_change;
    bool has_collector; /* A collector is running. Only source_methods.pending sets this. */
};

/* These convert pending work to and from the JSON object of the HTTP API. */
json_t *pending_to_json(const struct pending_work *pending);
bool pending_from_json(const json_t *object, struct pending_work *pending);

enum status_section {
    STATUS_HOSTS,
    STATUS_LOSSES,
    STATUS_STACKS, /* Counts the samples by how their stacks were unwound and why they end. */
    STATUS_BINARIES,
    STATUS_PENDING,
    /* Counts each program's generated code that has no name. That takes a profile, so source_status
     * gives this table only its columns. */
    STATUS_UNNAMED_CODE,
    /* This table too gets only its columns, because its lists depend on the output's format. Its
     * rows are status.runtimes. */
    STATUS_RUNTIMES,
    STATUS_SECTION_COUNT,
};

extern const char *const status_section_names[STATUS_SECTION_COUNT];

/* The members are in Unix seconds. */
struct status_request {
    int64_t losses_since;   /* Earlier losses and runtimes are left out. It may be INT64_MIN. */
    int64_t silent_before;  /* A host whose agent was last seen before this is shown as silent. */
    int64_t retired_before; /* If that was also before this, it is retired instead. */
};

struct status {
    struct table sections[STATUS_SECTION_COUNT];
    struct runtime_groups runtimes;
    bool has_anonymous_code; /* If this is false, STATUS_UNNAMED_CODE needs no rows. */
    char *forwarding_error;  /* NULL unless forwarding to ClickHouse is failing. */
};

/* Fills a zeroed status from a source. */
bool source_status(struct source *source, const struct status_request *request,
                   struct status *status, struct error *err);
int64_t status_silent_hosts(const struct status *status);
/* The surplus samples, of processes that another agent sampled too, do not count as lost here. */
int64_t status_lost_samples(const struct status *status);
int64_t status_surplus_samples(const struct status *status);
void status_deinit(struct status *status);

/* Fills a zeroed list. The binaries are sorted by name, and those without a name come last. */
bool source_binaries(struct source *source, struct binary_list *list, struct error *err);
void binary_list_deinit(struct binary_list *list);
