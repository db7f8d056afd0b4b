/* What a report's handler works with, and the steps that most handlers share. */
#pragma once
#include "collector/query/report.h"

/* The hosts that have samples on one side of a comparison. */
struct side_hosts {
    size_t count;
    double mean; /* How many of them ran the side at a time, on average. It is at least 1. */
};

/* report_run sets this up for one call of a handler, and releases it afterwards. */
struct report_context {
    const struct report_request *request;
    const struct source_address *address;
    struct report_output *output;
    struct source *source; /* The open database, or NULL if the report needs none. */
    /* The name of the profiled function that the user asked about, or NULL. Bytes that are not
     * UTF-8 are escaped, as they are in stored names, so that the two can be compared. */
    char *function;
    char *place;                            /* The value of --in, escaped likewise, or NULL. */
    struct profile profile, base;           /* report_load and report_load_comparison fill these. */
    struct side_hosts base_hosts, to_hosts; /* Set if both sides of a comparison have samples. */

    /* Most handlers fill this table, and report_run then writes it. The others leave it without
     * columns and write their result themselves, to the renderer or to the output's stream. */
    struct table table;
    struct renderer renderer;
};

/* docs/cli.md and docs/http.md describe the handlers' results. */
typedef bool report_handler(struct report_context *context, struct error *err);
report_handler handle_top, handle_stacks, handle_callers, handle_callees, handle_lines,
    handle_timeline, handle_diff, handle_outliers, handle_binaries, handle_missing, handle_export,
    handle_flame, handle_status, handle_pending, handle_choices, handle_examples, handle_sql;

report_handler handle_label_pairs;

/* Appends a note for the user to output->summary. The command line prints notes on stderr. */
void report_note(struct report_context *context, const char *format, ...) PRINTF_LIKE(2);

/* Loads the samples that the request's filter selects, describes them in the summary, and returns
 * the context's profile. `shape` says what the profile must hold; its filter is ignored. If the
 * user named a function, only the stacks that show it are kept. */
struct profile *report_load(struct report_context *context, struct profile_request shape,
                            struct error *err);
/* Does the same for a report that needs certain frames, whatever --frames says. */
struct profile *report_load_frames(struct report_context *context, struct profile_request shape,
                                   enum shown_frames frames, struct error *err);
/* Loads the two profiles of a diff, which have the same event, finds their hosts, and describes
 * them in the summary. */
bool report_load_comparison(struct report_context *context, struct error *err);

/* Returns a new JSON object with the profile's event, totals and time range. */
json_t *report_summarize_profile(const struct profile *profile);
/* Returns a new JSON array of notes for the user. The first gives the profile's size or says why it
 * is empty, and a second gives the error if the profile is thinned. */
json_t *report_describe_profile(const struct profile *profile);
