/* Where reports get their samples: a data directory, or ClickHouse.
 *
 * Collectors may write meanwhile. One thread a source. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/query/profile.h"
#include "collector/query/render.h"
#include "collector/query/status.h"
#include "collector/store/database.h"

/* Borrows its strings. */
struct source_address {
    const char *data_dir;
    struct clickhouse_address clickhouse; /* Used instead if it has a URL. */
};

/* What the data can be asked to list: the fields, and these. */
enum {
    VALUES_OF_EVENTS = FIELD_COUNT,
    VALUES_OF_LABELS, /* As KEY=VALUE. */
    VALUES_KIND_COUNT,
};

struct sql_request {
    const char *text;
    size_t limit;       /* Of rows in each statement's result; 0 for all. */
    bool is_restricted; /* It came over the network, and so gets limited memory and rows. */
};

enum {
    RESTRICTED_SQL_ROWS = 100000
};

struct source {
    const struct source_methods *methods;
};

/* What each kind of source provides. Results start empty. */
struct source_methods {
    void (*destroy)(struct source *source);
    /* Fills the samples, groups and times of the event that the profile names. */
    bool (*load)(struct source *source, const struct profile_request *request,
                 struct profile *profile, struct error *err);
    /* The distinct values of one kind, in order. */
    bool (*values)(struct source *source, unsigned kind, struct names *values, struct error *err);
    /* The time that the data spans. Both are 0 if no samples are stored. */
    bool (*span)(struct source *source, int64_t *start, int64_t *end, struct error *err);
    bool (*status)(struct source *source, const struct status_request *request,
                   struct status *status, struct error *err);
    bool (*pending)(struct source *source, struct database_pending *pending, struct error *err);
    /* A row for each binary; see enum binary_column. */
    bool (*binaries)(struct source *source, struct table *table, struct error *err);
    /* Runs statements that only read, and renders each one's result as it comes. */
    bool (*sql)(struct source *source, const struct sql_request *request, struct renderer *renderer,
                struct error *err);
};

struct source *source_create(const struct source_address *address, struct error *err);
void source_destroy(struct source *source); /* Accepts NULL. */
DEFINE_OWNED(source)

/* Fills an empty profile, choosing the event if the filter does not. Finding no samples is not a
 * failure. */
bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err);
