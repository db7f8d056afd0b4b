#include "collector/query/report.h"

#include "collector/query/exports.h"
#include "collector/query/handlers.h"
#include "shared/base/text.h"
#include "shared/options/options.h"

/* The options of a report are both its command's flags and its route's parameters. An option
 * without help text is hidden: "function" is, because a command takes the function as an operand.
 * report_options.c stores the value of each option in the request. */
#define OPTIONS(...) ((const struct option_spec[]){__VA_ARGS__, {0}})

static const struct option_spec binaries_options[] = {
    {"sort", "COST", "self (default), or total: stacks with an unnamed frame anywhere"},
    {0},
};

/* `farstack --help` lists the commands in this order. */
const struct report all_reports[] = {
    {
        .name = "top",
        .handler = handle_top,
        .selection = SELECTS_SAMPLES,
        .options = OPTIONS(
            {"by", "KEY",
             "rank by module, host, service, container, comm, thread, pid, state or a label"},
            {"sort", "COST", "self (default) or total, which includes callees"}),
        .command = "farstack top",
        .brief = "rank functions, modules, hosts, services or labels",
        .description = "Ranks functions by weight. 'self' is what a function spends itself, and\n"
                       "'total' includes what it calls.",
    },
    {
        .name = "stacks",
        .handler = handle_stacks,
        .selection = SELECTS_SAMPLES,
        .command = "farstack stacks",
        .brief = "rank whole call stacks",
        .description =
            "Ranks call stacks by weight. Each reads from the outermost frame to the leaf.",
    },
    {
        .name = "callers",
        .handler = handle_callers,
        .selection = SELECTS_SAMPLES,
        .operand = OPERAND_FUNCTION,
        .options = OPTIONS({"function", "NAME"}),
        .command = "farstack callers",
        .brief = "show who calls a function",
        .description =
            "Splits a function's cost among its callers. 'share' is of the function's total.",
    },
    {
        .name = "callees",
        .handler = handle_callees,
        .selection = SELECTS_SAMPLES,
        .operand = OPERAND_FUNCTION,
        .options = OPTIONS({"function", "NAME"}),
        .command = "farstack callees",
        .brief = "show what a function calls",
        .description =
            "Splits a function's cost among its callees. 'share' is of the function's total.",
    },
    {
        .name = "lines",
        .handler = handle_lines,
        .selection = SELECTS_SAMPLES,
        .operand = OPERAND_OPTIONAL_FUNCTION,
        .options =
            OPTIONS({"function", "NAME"},
                    {"sort", "COST", "self (default) or total, which includes what a line calls"}),
        .command = "farstack lines",
        .brief = "rank source lines",
        .description =
            "Ranks the source lines of a function, or of all. 'total' includes what a line calls.",
    },
    {
        .name = "timeline",
        .handler = handle_timeline,
        .selection = SELECTS_SAMPLES,
        .operand = OPERAND_OPTIONAL_FUNCTION,
        .options = OPTIONS({"function", "NAME"},
                           {"step", "TIME", "the length of a step, rounded up to whole buckets"},
                           {"steps", "N", "instead, make at most about this many (default: 40)"}),
        .shows_all_rows = true,
        .command = "farstack timeline",
        .brief = "show cost over time",
        .description =
            "Shows the cost of a function, or of everything, over time, and marks where it\n"
            "rose or fell by more than noise.",
    },
    {
        .name = "diff",
        .handler = handle_diff,
        .selection = SELECTS_TWO_SETS,
        .options =
            OPTIONS({"base", "FILTER", "the samples to compare with, such as '--label version=1'"},
                    {"to", "FILTER", "the samples to judge, such as '--label version=2'"},
                    {"sort", "COST", "compare self (default) or total, which includes callees"},
                    {"rank", "CHANGE", "rank by the change in cores (default), or in share"}),
        .command = "farstack diff",
        .brief = "show what grew and shrank between two selections",
        .description =
            "Compares the samples of --base and --to, in cores and in share. A change that\n"
            "sampling alone could explain is marked 'noise'. Other filters apply to both sides.",
    },
    {
        .name = "outliers",
        .handler = handle_outliers,
        .selection = SELECTS_SAMPLES,
        .options =
            OPTIONS({"by", "KEY",
                     "compare these: host (default), service, container, comm, pid or a label"}),
        .command = "farstack outliers",
        .brief = "find the hosts that differ from their peers",
        .description =
            "Compares each host with the median host, in its load and in the function whose share\n"
            "is furthest above the usual. Filter to hosts that should be alike.",
    },
    {
        .name = "binaries",
        .handler = handle_binaries,
        .selection = SELECTS_SAMPLES,
        .options = binaries_options,
        .shows_all_rows = true,
        .command = "farstack debuginfo list",
        .brief = "show every binary, where its best file came from and what it lacks",
        .description =
            "Shows all known binaries. Filters choose the samples that the shares are of.",
    },
    {
        .name = "missing",
        .handler = handle_missing,
        .selection = SELECTS_SAMPLES,
        .options = binaries_options,
        .command = "farstack debuginfo missing",
        .brief = "rank the binaries that lack files by the weight that stays unnamed",
        .description =
            "Ranks the sampled binaries that lack files. 'unnamed' is the share of the weight "
            "spent\n"
            "in a binary's unnamed code, and 'in stacks' the share with such a frame anywhere.",
    },
    {
        .name = "export",
        .handler = handle_export,
        .selection = SELECTS_SAMPLES,
        .result = RESULT_EXPORT,
        .options =
            OPTIONS({"format", "FORMAT", export_formats_help},
                    {"weight", NULL,
                     "folded: write weights (nanoseconds for clocks) instead of sample counts"},
                    {"invert", NULL, "svg: start from the leaves"}),
    },
    {
        .name = "flame",
        .handler = handle_flame,
        .selection = SELECTS_ONE_OR_TWO_SETS,
        .result = RESULT_JSON,
        .options = OPTIONS({"invert"}, {"nodes", "N"}, {"zoom", "NAME", .repeats = true},
                           {"base", "FILTER"}, {"to", "FILTER"}),
    },
    {
        .name = "status",
        .handler = handle_status,
        .result = RESULT_SEVERAL_TABLES,
        .options =
            OPTIONS({"silent-after", "TIME", "a host is silent after this long (default: 2m)"},
                    {"since", "TIME", "only count losses from this age or time on"},
                    {"format", "FORMAT", "table (default), json, or csv for the hosts alone"}),
    },
    {.name = "pending", .handler = handle_pending, .result = RESULT_JSON},
    {.name = "choices", .handler = handle_choices},
    {.name = "examples", .handler = handle_examples, .needs_no_source = true},
    {.name = "sql", .handler = handle_sql, .operand = OPERAND_SQL, .shows_all_rows = true},
    {0},
};

const struct report *report_find(const char *name)
{
    for (const struct report *report = all_reports; report->name; report++)
        if (strcmp(report->name, name) == 0)
            return report;
    return NULL;
}

void report_request_deinit(struct report_request *request)
{
    filter_deinit(&request->filter);
    filter_deinit(&request->base);
    ARRAY_FREE(request->zoom);
}

void report_output_deinit(struct report_output *output)
{
    json_decref(output->summary);
}

static const char *content_type_of(const struct report_request *request)
{
    static const char *const types[] = {[RENDER_TABLE] = "text/plain; charset=utf-8",
                                        [RENDER_CSV] = "text/csv; charset=utf-8",
                                        [RENDER_JSON] = "application/json"};
    if (request->report->result == RESULT_EXPORT)
        return export_format_of(request)->content_type;
    return types[report_writes_tables(request->report) ? request->format : RENDER_JSON];
}

bool report_run(const struct report_request *request, const struct source_address *address,
                struct report_output *output, struct error *err)
{
    const struct export_format *export_format = export_format_of(request);
    if (export_format->is_binary && output->terminal_width)
        return error_set(err, ERROR_USAGE, "%s is not text; name a file with -o, or use a pipe",
                         export_format->name);
    output->content_type = content_type_of(request);
    output->summary = json_pack("{s[]}", "notes");

    SCOPED(report_context) context = {.request = request, .address = address, .output = output};
    context.renderer = (struct renderer){output->out, request->format, output->terminal_width};
    if (request->function)
        context.function = text_copy_utf8(request->function, strlen(request->function));
    if (!request->report->needs_no_source) {
        context.source = source_create(address, err);
        if (!context.source)
            return false;
    }
    if (!request->report->handler(&context, err))
        return false;
    if (context.table.columns.count > 0) {
        render_table(&context.renderer, &context.table);
        json_object_set_new(output->summary, "omitted_rows",
                            json_integer((json_int_t)context.table.omitted_rows));
    }
    return true;
}
