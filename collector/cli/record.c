/* farstack record. */
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/session.h"
#include "shared/options/sampling_options.h"

#define DEFAULT_HZ "499"

static bool run_record(const struct options *options, struct error *err)
{
    SCOPED(arguments) collector = {0};
    arguments_forward(&collector, options, session_collector_options);

    SCOPED(arguments) agent = {0};
    if (!options_text(options, "frequency", NULL))
        arguments_add(&agent, "--frequency=" DEFAULT_HZ);
    arguments_forward(&agent, options, live_options);
    arguments_forward(&agent, options, sampling_options);
    if (options->operand_count > 0)
        arguments_add(&agent, "--");
    for (size_t i = 0; i < options->operand_count; i++)
        arguments_add(&agent, "%s", options->operands[i]);

    struct session_setup setup = {
        .collector_arguments = &collector,
        .agent_arguments = &agent,
        .is_terminal_free = options->operand_count == 0,
    };
    if (!cli_data_dir(options, &setup.data_dir, err) || !session_run(&setup, err))
        return false;
    session_suggest_next_step(options);
    return true;
}

const struct subcommand record_command = {
    .name = "record",
    .brief = "profile a command, processes, a cgroup or this host",
    .syntax.program = "farstack record",
    .syntax.usage = "[OPTIONS] [-p PID[,PID...] | --cgroup PATH | -- COMMAND...]",
    .syntax.summary =
        "Profiles a command, running processes, a cgroup or, without any of these, the whole\n"
        "host, and adds the samples to the data directory. Ctrl-C stops it and keeps them.",
    .syntax.groups = {cli_source_options, live_options, sampling_options,
                      session_collector_options},
    .syntax.takes_command = true,
    .takes_operands = true,
    .run = run_record,
};
