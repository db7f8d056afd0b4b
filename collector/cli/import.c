/* farstack import. */
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/session.h"
#include "shared/options/sampling_options.h"

static bool run_import(const struct options *options, struct error *err)
{
    if (options->operand_count != 1)
        return error_set(err, ERROR_USAGE,
                         "give one perf.data file, or - for standard input; see 'farstack import "
                         "--help'");
    SCOPED(arguments) collector = {0};
    arguments_forward(&collector, options, session_collector_options);

    SCOPED(arguments) agent = {0};
    arguments_add(&agent, "--import=%s", options->operands[0]);
    arguments_forward(&agent, options, import_options);
    arguments_forward(&agent, options, sampling_options);

    /* The agent and a private collector are short-lived, so page faults matter more than memory. */
    setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1", false);
    struct session_setup setup = {.collector_arguments = &collector, .agent_arguments = &agent};
    setup.binaries_root = options_text(options, "symfs", NULL);
    if (!cli_data_dir(options, &setup.data_dir, err) || !session_run(&setup, err))
        return false;
    session_suggest_next_step(options);
    return true;
}

const struct subcommand import_command = {
    .name = "import",
    .brief = "store the samples of a perf.data file",
    .syntax.program = "farstack import",
    .syntax.usage = "[OPTIONS] FILE",
    .syntax.summary =
        "Adds the samples that 'perf record' wrote to FILE, or with - to standard input, to the\n"
        "data directory. Importing a recording again does not count it twice.",
    .syntax.groups = {cli_source_options, import_options, sampling_options,
                      session_collector_options},
    .takes_operands = true,
    .run = run_import,
};
