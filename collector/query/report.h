/* Reports: everything that the command line and the HTTP API can show about stored samples.
 *
 * A caller fills a struct report_request, either in C or from options with report_request_parse,
 * and passes it to report_run. The command line and the HTTP API do exactly that, so their results
 * cannot differ.
 *
 * To add a report, write its handler in reports/ and add a row to reports/all_reports.c. Its HTTP
 * route and its farstack command both follow from the row. To add an export format, write a writer
 * in export/ and add a row to the table in reports/exports.c.
 *
 * A request and its output belong to one thread. */
#pragma once
#include <jansson.h>

#include "collector/query/open_source.h"

struct report_context;

/* Says which filters a report takes. */
enum report_selection {
    SELECTS_SAMPLES,
    SELECTS_NOTHING,
    SELECTS_RANGE,    /* It takes only --since and --until, which are among its own options. */
    SELECTS_TWO_SETS, /* It compares the samples of two filters. */
    SELECTS_ONE_OR_TWO_SETS, /* It compares two filters only if given --base or --to. */
};

/* Says what a report writes, and so which formats it offers. */
enum report_result {
    RESULT_TABLE,          /* One table, in any enum render_format and with a limit on its rows. */
    RESULT_SEVERAL_TABLES, /* Several whole tables, in any enum render_format. */
    RESULT_EXPORT,         /* A file in any struct export_format. */
    RESULT_JSON,
};

/* Says what the argument of a report's command is. */
enum report_operand {
    OPERAND_NONE,
    OPERAND_FUNCTION,
    OPERAND_OPTIONAL_FUNCTION,
    OPERAND_SQL, /* A query. Over HTTP it is the body of a POST. */
};

enum report_order {
    REPORT_BY_SELF,  /* By the cost of the stacks whose leaf is in the function. */
    REPORT_BY_TOTAL, /* By the cost of all stacks that contain the function. */
};

/* Says what `top` does with the callers that only pass their cost on. */
enum report_callers {
    CALLERS_DEFAULT, /* They are folded only in a text table that is sorted by total. */
    CALLERS_ALL,
    CALLERS_FOLDED,
    CALLERS_MARKED, /* All are shown, and a column marks them. */
};

struct report {
    const char *name; /* The last part of its HTTP path. */
    bool (*handler)(struct report_context *context, struct error *err);
    /* The report's own options. `selection` adds the filters, and `result` --format and --limit. */
    const struct option_spec *options;
    enum report_selection selection;
    enum report_result result;
    enum report_operand operand;
    bool shows_all_rows;  /* Its text table is not cut to 30 rows by default. */
    bool needs_no_source; /* The handler reads no database, or opens it itself. */

    /* The command that runs it, such as "farstack top", and the command's help. These are NULL if
     * only HTTP offers the report, or if cli/reports.c writes its command by hand. */
    const char *command, *brief, *description;
};

extern const struct report all_reports[];           /* A row without a name ends the table. */
const struct report *report_find(const char *name); /* Returns NULL if there is no such report. */

/* The option of every report that writes tables. */
#define SHAPE_OPTION                                                                          \
    {                                                                                         \
        "shape", "SHAPE", "JSON as objects (default), or as table: lists of columns and rows" \
    }

static inline bool report_writes_tables(const struct report *report)
{
    return report->result == RESULT_TABLE || report->result == RESULT_SEVERAL_TABLES;
}

/* Only `report` must be set. Zero is the default of every other member, and a report ignores the
 * members that it has no use for. The request owns its filters and the array `zoom`, and borrows
 * all other strings. */
struct report_request {
    const struct report *report;

    /* Which samples to read. A comparison shows the change from `base` to `filter`. */
    struct filter filter, base;
    bool compares;
    const char *function; /* Only stacks with a function of this name are kept. */
    const char *place;    /* Chooses among functions of that name, as in profile_request. */

    /* How to make the rows of a table. */
    const char *group_by; /* The text of --by, which reports/keys.h reads. */
    enum report_callers callers;
    enum report_order order;
    bool has_order;      /* The user gave --sort. Otherwise `top` chooses the order. */
    bool ranks_by_share; /* `diff` ranks by the change in share, and not in weight per second. */
    bool ranks_by_fleet; /* It ranks by the change on all hosts together, and not for each host. */
    uint32_t steps;      /* About how many rows a timeline has. */
    int64_t step_s;      /* The length of a timeline's step, which overrides `steps`. */
    size_t limit;        /* The most rows to show, or 0 for all. */
    enum render_format format;
    enum render_shape shape;

    /* Exports and flame graphs. */
    const struct export_format *export_format;
    const char *module;  /* The name or build-id of the binary that a compiler's profile is for. */
    bool writes_weights; /* Folded stacks show weights instead of sample counts. */
    bool is_inverted;    /* A flame graph starts from the leaves. */
    bool splits_modules; /* Functions of one name in different modules get separate nodes. */
    const char *search;  /* A pattern whose matches a flame graph marks and keeps, or NULL. */
    size_t max_nodes;
    /* The frame names from the root to the node that the user zoomed to. */
    ARRAY(const char *) zoom;

    bool shows_instructions; /* `annotate` lists instructions instead of lines. */
    bool has_own_source;     /* Its client will look for source files, and say which it lacks. */

    const char *sql;
    bool restricts_sql; /* The SQL came over the network, so its memory and rows are limited. */
    struct sql_choices sql_choices;
    struct status_request status;
};

void report_request_deinit(struct report_request *request);

/* The caller sets the first three members and zeroes the rest, which report_run fills. */
struct report_output {
    FILE *out;             /* The caller checks this stream for write errors. */
    size_t terminal_width; /* 0 unless the result is shown on a terminal. */
    bool logs_notes;       /* Notes, such as the sample count, go to stderr as well as `summary`. */

    const char *content_type;
    json_t *summary; /* Describes the result. docs/http.md lists its members. */
};

void report_output_deinit(struct report_output *output);

/* Opens the source and writes the report. Finding no samples is not a failure; the summary then
 * says why there are none. */
bool report_run(const struct report_request *request, const struct source_address *address,
                struct report_output *output, struct error *err);
