/* The subcommands that only ask a question. */
#include "collector/cli/commands.h"

#define REPORT(word, words, operand, short_help, long_help)                        \
    {                                                                              \
        .name = #word, .brief = (short_help), .syntax.program = "farstack " words, \
        .syntax.usage = "[OPTIONS]" operand, .syntax.summary = (long_help),        \
        .takes_operands = sizeof(operand) > 1, .question = &word##_question        \
    }

const struct subcommand top_command =
    REPORT(top, "top", "", "rank functions, modules, hosts, services or labels",
           "Ranks functions by weight. 'self' is what a function spends itself, and\n"
           "'total' includes what it calls.");

const struct subcommand stacks_command =
    REPORT(stacks, "stacks", "", "rank whole call stacks",
           "Ranks call stacks by weight. Each reads from the outermost frame to the leaf.");

const struct subcommand callers_command =
    REPORT(callers, "callers", " FUNCTION", "show who calls a function",
           "Splits a function's cost among its callers. 'share' is of the function's total.");

const struct subcommand callees_command =
    REPORT(callees, "callees", " FUNCTION", "show what a function calls",
           "Splits a function's cost among its callees. 'share' is of the function's total.");

const struct subcommand lines_command =
    REPORT(lines, "lines", " [FUNCTION]", "rank source lines",
           "Ranks the source lines of a function, or of all. 'total' includes what a line calls.");

const struct subcommand timeline_command =
    REPORT(timeline, "timeline", " [FUNCTION]", "show cost over time",
           "Shows the cost of a function, or of everything, over time, and marks where it\n"
           "rose or fell by more than noise.");

const struct subcommand diff_command =
    REPORT(diff, "diff", "", "show what grew and shrank between two selections",
           "Compares the samples of --base and --to, in cores and in share. A change that\n"
           "sampling alone could explain is marked 'noise'. Other filters apply to both sides.");

const struct subcommand outliers_command =
    REPORT(outliers, "outliers", "", "find the hosts that differ from their peers",
           "Compares each host with the median host, in its load and in the function whose share\n"
           "is furthest above the usual. Filter to hosts that should be alike.");

const struct subcommand debuginfo_missing_command = REPORT(
    missing, "debuginfo missing", "",
    "rank the binaries that lack files by the weight that stays unnamed",
    "Ranks the sampled binaries that lack files. 'unnamed' is the share of the weight spent\n"
    "in a binary's unnamed code, and 'in stacks' the share with such a frame anywhere.");

const struct subcommand debuginfo_list_command = {
    .name = "list",
    .brief = "show every binary, where its best file came from and what it lacks",
    .syntax.program = "farstack debuginfo list",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary =
        "Shows all known binaries. Filters choose the samples that the shares are of.",
    .question = &binaries_question,
};
