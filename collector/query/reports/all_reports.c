/* The table of all reports. */
#include "collector/query/exports.h"
#include "collector/query/reports/annotate.h"
#include "collector/query/reports/context.h"
#include "collector/query/reports/snapshot.h"

/* The options of a report are both its command's flags and its route's parameters. An option
 * without help text is hidden: "function" is, because a command takes the function as an operand.
 * report_options.c stores the value of each option in the request. */
#define OPTIONS(...) ((const struct option_spec[]){__VA_ARGS__, {0}})

#define FUNCTION_OPTIONS                                                           \
    {"function", "NAME"},                                                          \
    {                                                                              \
        "in", "PLACE", "only the function in this source file, module or language" \
    }

static const struct option_spec binaries_options[] = {
    {"sort", "COST", "self (default), or total: stacks with an unnamed frame anywhere"},
    {0},
};

/* `farstack --help` lists the commands in this order. */
const struct report all_reports[] = {
    {"top", handle_top,
     .options = OPTIONS({"by", "KEY,...",
                         "function (default), module, language, activity, exe, host, service, "
                         "container, comm, thread, pid, state or a label"},
                        {"callers", "HOW",
                         "those that only pass their cost on: all, folded or marked (default: "
                         "folded in a table sorted by total)"},
                        {"sort", "COST", "self (default) or total, which includes callees"}),
     .command = "farstack top", .brief = "rank functions, modules, languages, hosts or labels",
     .description =
         "Ranks functions by weight. 'self' is what a function spends itself, and\n"
         "'total' includes what it calls. With --frames runtime, the native code that\n"
         "a runtime's function calls counts as its own. --by activity shows the time in\n"
         "garbage collection and in compilers."},

    {"stacks", handle_stacks, .command = "farstack stacks", .brief = "rank whole call stacks",
     .description =
         "Ranks call stacks by weight. Each reads from the outermost frame to the leaf."},

    {"callers", handle_callers, .operand = OPERAND_FUNCTION, .options = OPTIONS(FUNCTION_OPTIONS),
     .command = "farstack callers", .brief = "show who calls a function",
     .description =
         "Splits a function's cost among its callers. 'share' is of the function's total."},

    {"callees", handle_callees, .operand = OPERAND_FUNCTION, .options = OPTIONS(FUNCTION_OPTIONS),
     .command = "farstack callees", .brief = "show what a function calls",
     .description =
         "Splits a function's cost among its callees. 'share' is of the function's total."},

    {"lines", handle_lines, .operand = OPERAND_OPTIONAL_FUNCTION,
     .options =
         OPTIONS(FUNCTION_OPTIONS,
                 {"sort", "COST", "self (default) or total, which includes what a line calls"}),
     .command = "farstack lines", .brief = "rank source lines",
     .description =
         "Ranks the source lines of a function, or of all. 'total' includes what a line calls."},

    {"annotate", handle_annotate, .operand = OPERAND_FUNCTION, .shows_all_rows = true,
     .options = OPTIONS(FUNCTION_OPTIONS, {"asm", NULL, "list instructions instead of lines"},
                        {"own-source"})},

    {"timeline", handle_timeline, .operand = OPERAND_OPTIONAL_FUNCTION,
     .options = OPTIONS(FUNCTION_OPTIONS,
                        {"step", "TIME", "the length of a step, rounded up to whole buckets"},
                        {"steps", "N", "instead, make at most about this many (default: 40)"}),
     .shows_all_rows = true, .command = "farstack timeline", .brief = "show cost over time",
     .description =
         "Shows the cost of a function, or of everything, over time, and marks where it\n"
         "rose or fell by more than noise."},

    {"diff", handle_diff, .selection = SELECTS_TWO_SETS,
     .options = OPTIONS(
         {"base", "FILTER", "the samples to compare with, such as '--label version=1'"},
         {"to", "FILTER", "the samples to judge, such as '--label version=2'"},
         {"sort", "COST", "compare self (default), or total with callees (default for offcpu)"},
         {"callers", "HOW",
          "those that only pass their cost on: all or folded (default: folded in a table of "
          "totals)"},
         {"rank", "CHANGE",
          "host: the cost for each host (default); cores: of all hosts; or share"}),
     .command = "farstack diff", .brief = "show what grew and shrank between two selections",
     .description =
         "Compares the samples of --base and --to, in their cost for each host and in share,\n"
         "so a canary on one host compares with a whole fleet. A change that sampling alone\n"
         "could explain is marked 'noise'. Other filters apply to both sides."},

    {"outliers", handle_outliers,
     .options = OPTIONS(
         {"by", "KEY", "host (default), service, container, exe, comm, thread, pid or a label"}),
     .command = "farstack outliers", .brief = "find the hosts that differ from their peers",
     .description =
         "Compares each host with the median host, in its load and in the function whose share\n"
         "is furthest above the usual. Filter to hosts that should be alike."},

    {"binaries", handle_binaries, .options = binaries_options, .shows_all_rows = true,
     .command = "farstack debuginfo list",
     .brief = "show every binary, where its best file came from and what it lacks",
     .description = "Shows all known binaries. Filters choose the samples that the shares are of."},

    {"missing", handle_missing, .options = binaries_options,
     .command = "farstack debuginfo missing",
     .brief = "rank the binaries that lack files by the weight that stays unnamed",
     .description =
         "Ranks the sampled binaries that lack files. 'unnamed' is the share of the weight spent\n"
         "in a binary's unnamed code, and 'in stacks' the share with such a frame anywhere."},

    {"export", handle_export, .result = RESULT_EXPORT,
     .options =
         OPTIONS({"format", "FORMAT", export_formats_help},
                 {"module", "NAME", "llvm-sample and bolt: the binary, by its name or build-id"},
                 {"weight", NULL,
                  "folded: write weights (nanoseconds for clocks) instead of sample counts"},
                 {"invert", NULL, "svg and html: start from the leaves"})},

    {"flame", handle_flame, .selection = SELECTS_ONE_OR_TWO_SETS, .result = RESULT_JSON,
     .options = OPTIONS({"invert"}, {"nodes", "N"}, {"zoom", "NAME", .repeats = true}, {"modules"},
                        {"search", "REGEX"}, {"base", "FILTER"}, {"to", "FILTER"})},

    {"status", handle_status, .selection = SELECTS_NOTHING, .result = RESULT_SEVERAL_TABLES,
     .needs_no_source = true,
     .options = OPTIONS(
         {"silent-after", "TIME", "a host is silent after this long (default: 2m)"},
         {"retired-after", "TIME", "a host is retired once silent this long (default: 1d)"},
         {"since", "TIME", "only count losses from this age or time on"},
         {"format", "FORMAT", "table (default), json, or csv for the hosts alone"}, SHAPE_OPTION)},

    {"pending", handle_pending, .selection = SELECTS_NOTHING, .result = RESULT_JSON},
    {"snapshot", handle_snapshot, .selection = SELECTS_NOTHING, .result = RESULT_JSON},
    {"choices", handle_choices, .selection = SELECTS_RANGE,
     .options = OPTIONS({"since", "TIME"}, {"until", "TIME"}, {"snapshot", "SNAPSHOT"})},
    {"label-pairs", handle_label_pairs},
    {"examples", handle_examples, .selection = SELECTS_NOTHING, .needs_no_source = true},
    {"sql", handle_sql, .selection = SELECTS_NOTHING, .operand = OPERAND_SQL,
     .options = sql_choices_options, .shows_all_rows = true},
    {0},
};

const struct report *report_find(const char *name)
{
    for (const struct report *report = all_reports; report->name; report++)
        if (strcmp(report->name, name) == 0)
            return report;
    return NULL;
}
