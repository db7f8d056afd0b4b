/* What a report's handler works with, and the steps that most handlers share. */
#pragma once
#include "collector/query/report.h"

/* report_run sets this up for one call of a handler. */
struct report_context {
    const struct report_request *request;
    const struct source_address *address;
    struct report_output *output;
    struct source *source; /* It is open unless the report has needs_no_source. */
    /* The request's function, or NULL. Bytes that are not UTF-8 are escaped, as in stored names. */
    char *function;

    /* Most handlers fill this table, and report_run then writes it. The others leave it without
     * columns and write their result themselves, to the renderer or to the output's stream. */
    struct table table;
    struct renderer renderer;
};

void report_context_deinit(struct report_context *context);

/* Adds a line for people to the summary. The command line shows such notes on stderr. */
void report_note(struct report_context *context, const char *format, ...) PRINTF_LIKE(2);

/* Fills an empty profile with the samples that the request's filter selects, and describes the
 * profile in the summary. `shape` says what the profile must hold; its filter is ignored. */
bool report_load(struct report_context *context, struct profile_request shape,
                 struct profile *profile, struct error *err);
/* Fills two empty profiles of the same event, from the request's `base` and from its `filter`, and
 * describes them in the summary. */
bool report_load_comparison(struct report_context *context, struct profile *base,
                            struct profile *to, struct error *err);

/* Returns a new object with the members of a summary that describe the profile. */
json_t *report_summarize_profile(const struct profile *profile);
