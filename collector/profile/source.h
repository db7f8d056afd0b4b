/* A source is a store as the reports see it: either the SQLite database in a data directory
 * (collector/store/source.h) or a ClickHouse database (collector/clickhouse/source.h).
 *
 * A source only supplies raw facts. Everything that decides what a report says is written once, in
 * this folder: load.h and builder.h make profiles, and status.h makes the status and the list of
 * binaries.
 *
 * Collectors may write to the store while it is being read. Use a source from one thread only. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/profile/span_request.h"
#include "collector/profile/sql_choices.h"
#include "collector/profile/status.h"
#include "collector/table/render.h"

/* source_methods.values lists the values of an `enum field`, such as all hosts, or one of these. */
enum {
    VALUES_OF_EVENTS = FIELD_COUNT,
    VALUES_OF_LABELS, /* Each is listed as KEY=VALUE. */
    VALUES_KIND_COUNT,
};

/* The facts behind `farstack status`, in any order. An unknown text is "", and a number is 0. */
struct status_facts {
    struct names strings; /* Owns all the strings below. */
    ARRAY(struct host_facts {
        const char *name, *arch, *kernel, *cpu_model, *agent_version;
        int64_t cpus;
        bool is_imported;  /* All of its samples came from imported recordings. */
        int64_t last_seen; /* In Unix seconds. */
        int64_t
            running_seen; /* The same for its agents that have not finished, or 0 if all have. */
        int64_t sampled, lost; /* Totals over all time. `sampled` includes the lost samples. */
        double clock_skew_s;
    })
    hosts;
    runtime_list runtimes;
    /* Has a row for each combination of host, event and reason. */
    ARRAY(struct loss_facts {
        const char *host, *event, *reason;
        int64_t count, last_time;
    })
    losses;
    /* Counts the samples for each combination of event, unwinding method and stack ending. */
    ARRAY(struct stack_facts {
        const char *event;
        enum wire_method method;
        enum stack_ending ending;
        int64_t count;
    })
    stacks;
    /* Counts the binaries in each state, such as "missing", "stripped" or "debuginfo". */
    ARRAY(struct state_facts {
        const char *state;
        int64_t count;
    })
    binary_states;
    bool has_anonymous_code; /* Some stored stack may have a frame of CODE_ANONYMOUS. */
    struct pending_work pending;
    const char *forwarding_error; /* NULL unless forwarding to ClickHouse is failing. */
};

/* The binaries that have a build-id, in any order. An unknown text is "". */
struct binary_list {
    struct names strings; /* Owns all the strings below. */
    ARRAY(struct binary_facts {
        const char *name, *state, *build_id, *origin, *last_error, *path;
        int64_t bytes; /* The total size of its files, or 0 if it has none. */
    })
    binaries;
    /* The paths at which agents saw the binaries. A binary may have several rows, and a path may be
     * repeated. */
    ARRAY(struct path_facts {
        const char *build_id, *paths; /* Each path is on a line. */
    })
    paths;
    ARRAY(struct distribution_facts {
        const char *host, *id; /* The ID in the host's os-release. */
    })
    distributions;
};

struct sql_request {
    const char *text;
    size_t limit;       /* The most rows to show for each statement, or 0 for all. */
    bool is_restricted; /* The query came over the network, so its memory and rows are limited. */
    struct sql_choices choices;
};

#define RESTRICTED_SQL_ROWS 100000

/* Adds a column to the result of a user's SQL. A column named `folded` is shown as a stack. */
static inline void sql_result_add_column(struct table *table, const char *name)
{
    table_add_column(table, name, name, strcmp(name, "folded") == 0 ? COLUMN_STACK : COLUMN_PLAIN);
}

struct source {
    const struct source_methods *methods;
};

/* The functions that the SQLite and ClickHouse sources implement. Results must be passed in
 * empty. */
struct source_methods {
    void (*destroy)(struct source *source);
    /* Fills the profile with the samples of profile->event, by calling profile_load_run. */
    bool (*load)(struct source *source, const struct profile_request *request,
                 struct profile *profile, struct error *err);
    /* Lists all hosts, services, events or the like, as `kind` says, in ascending order. If
     * `range` has --since or --until, it lists those that occur in the time buckets which that
     * selects, at a cost that follows the range. The filter's other conditions are ignored. */
    bool (*values)(struct source *source, unsigned kind, const struct filter *range,
                   struct names *values, struct error *err);
    /* Finds the range of time that the data covers. Both ends are 0 if no samples are stored. */
    bool (*span)(struct source *source, int64_t *start, int64_t *end, struct error *err);
    bool (*status_facts)(struct source *source, int64_t losses_since, struct status_facts *facts,
                         struct error *err);
    bool (*pending)(struct source *source, struct pending_work *pending, struct error *err);
    bool (*binary_list)(struct source *source, struct binary_list *list, struct error *err);
    /* Runs a user's SQL, which may only read, and renders the result of each statement. */
    bool (*sql)(struct source *source, const struct sql_request *request, struct renderer *renderer,
                struct error *err);
    /* Visits the spans that the request selects. Data of release 1 has none. */
    bool (*spans)(struct source *source, const struct span_request *request, struct error *err);
    /* Completes a snapshot whose time is set. Of the functions above, only `load` keeps to one. */
    bool (*take_snapshot)(struct source *source, struct snapshot *snapshot, struct error *err);
    /* Fails, as snapshot_fail_changed does, if the filter's range of time may have changed since
     * its snapshot. A snapshot never recovers, so success vouches for the loads before the call. */
    bool (*check_snapshot)(struct source *source, const struct filter *filter, struct error *err);
};

/* Accepts NULL. */
static inline void source_destroy(struct source *source)
{
    if (source)
        source->methods->destroy(source);
}
DEFINE_OWNED(source)
