/* What a report's handler works with, and the steps that most handlers share. */
#pragma once
#include "collector/query/report.h"

/* report_run sets this up for one call of a handler, and releases it afterwards. */
struct report_context {
    const struct report_request *request;
    const struct source_address *address;
    struct report_output *output;
    struct source *source; /* It is open unless the report has needs_no_source. */
    /* The request's function, or NULL. Bytes that are not UTF-8 are escaped, as in stored names. */
    char *function;
    struct profile profile, base; /* report_load and report_load_comparison fill these. */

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

/* Adds a line for people to the summary. The command line shows such notes on stderr. */
void report_note(struct report_context *context, const char *format, ...) PRINTF_LIKE(2);
/* Adds a note if no sample has a value for the key that the profile is grouped by. */
void report_note_absent_key(struct report_context *context, const char *key);

/* Loads the samples that the request's filter selects, describes them in the summary, and returns
 * the context's profile. `shape` says what the profile must hold; its filter is ignored. */
struct profile *report_load(struct report_context *context, struct profile_request shape,
                            struct error *err);
/* Loads both profiles, which are of the same event, and describes them in the summary. */
bool report_load_comparison(struct report_context *context, struct error *err);

/* Returns a new object with the members of a summary that describe the profile. */
json_t *report_summarize_profile(const struct profile *profile);
