/* Where reports get their samples: a data directory, or ClickHouse.
 *
 * Collectors may write meanwhile. One thread a source. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/profile/status.h"
#include "collector/table/render.h"

/* The columns of the table of binaries. */
enum binary_column {
    BINARY_NAME,
    BINARY_STATE,
    BINARY_BUILD_ID,
    BINARY_ORIGIN,
    BINARY_LAST_ERROR,
    BINARY_PATH,
    BINARY_BYTES,
    BINARY_COLUMN_COUNT,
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
    bool (*pending)(struct source *source, struct pending_work *pending, struct error *err);
    /* A row for each binary; see enum binary_column. */
    bool (*binaries)(struct source *source, struct table *table, struct error *err);
    /* Runs statements that only read, and renders each one's result as it comes. */
    bool (*sql)(struct source *source, const struct sql_request *request, struct renderer *renderer,
                struct error *err);
};

/* Accepts NULL. */
static inline void source_destroy(struct source *source)
{
    if (source)
        source->methods->destroy(source);
}
DEFINE_OWNED(source)
