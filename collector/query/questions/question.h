/* The questions that the command line and the HTTP API both answer. A question takes options and
 * writes bytes, so the two cannot differ. One thread at a time. */
#pragma once
#include <jansson.h>

#include "collector/query/open_source.h"

enum {
    QUESTION_OPTION_GROUPS = 3
};

/* One asking of a question. Set the members before the gap and zero the rest. */
struct inquiry {
    const struct options *options;
    struct source_address address;
    FILE *out;
    size_t terminal_width; /* 0 unless the answer goes to a terminal. */
    const char *sql;       /* For the question that takes it. */
    bool is_remote;        /* Notes are only kept, not logged, and SQL is restricted. */

    json_t *summary; /* What the answer is about, and notes for people; see docs/http.md. */
    const char *content_type;
    struct source *source;
};

struct question {
    const char *name; /* In the API's paths. */
    const struct option_spec *options[QUESTION_OPTION_GROUPS];
    bool (*answer)(struct inquiry *inquiry, struct error *err);
    const char *remote_format; /* The API's default, if it has an option "format". */
};

extern const struct question top_question, stacks_question, binaries_question, missing_question,
    outliers_question, callers_question, callees_question, lines_question, timeline_question,
    diff_question, flame_question, export_question, status_question, pending_question,
    choices_question, examples_question, sql_question;

const struct question *question_find(const char *name); /* NULL if there is none. */
const struct option_spec *question_find_option(const struct question *question, const char *name);

bool question_answer(const struct question *question, struct inquiry *inquiry, struct error *err);
void inquiry_deinit(struct inquiry *inquiry);
