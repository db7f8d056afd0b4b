/* The commands `farstack record` and `farstack import`. Each turns its options into arguments for
 * an agent, and has session.c run that agent. */
#include "collector/cli/commands.h"
#include "collector/cli/session.h"
#include "shared/base/buffer.h"
#include "shared/base/log.h"
#include "shared/options/sampling_options.h"

#define DEFAULT_HZ "499"

/* Both commands pass these options on to a private collector. */
static const struct option_spec collector_options[] = {
    {"debug-dir", "DIR", "also look for debug files here", .repeats = true},
    {"debuginfod", "URL", "ask this server for them, as well as $DEBUGINFOD_URLS", .repeats = true},
    {0},
};

/* Appends the word, in quotes if a shell would need them. */
static void append_shell_word(struct buffer *out, const char *word)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@%=";
    if (word[strspn(word, plain)] == '\0') {
        buffer_append_string(out, word);
        return;
    }
    buffer_append_byte(out, '\'');
    for (; *word; word++)
        buffer_append_string(out, *word == '\'' ? "'\\''" : (char[]){*word, '\0'});
    buffer_append_byte(out, '\'');
}

static void suggest_next_step(const struct options *options)
{
    SCOPED_BUFFER command = {0};
    buffer_append_string(&command, "farstack top");
    const char *data_dir = options_text(options, "data", NULL);
    if (data_dir) {
        buffer_append_string(&command, " --data ");
        append_shell_word(&command, data_dir);
    }
    log_info("to see the hot functions, run: %s", buffer_string(&command));
}

static bool run_record(const struct options *options, struct error *err)
{
    SCOPED(arguments) collector = {0};
    arguments_forward(&collector, options, collector_options);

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
    suggest_next_step(options);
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
    .syntax.groups = {cli_source_options, live_options, sampling_options, collector_options},
    .syntax.takes_command = true,
    .takes_operands = true,
    .run = run_record,
};

static bool run_import(const struct options *options, struct error *err)
{
    if (options->operand_count != 1)
        return error_set(err, ERROR_USAGE,
                         "give one perf.data file, or - for standard input; see 'farstack import "
                         "--help'");
    SCOPED(arguments) collector = {0};
    arguments_forward(&collector, options, collector_options);

    SCOPED(arguments) agent = {0};
    arguments_add(&agent, "--import=%s", options->operands[0]);
    arguments_forward(&agent, options, import_options);
    arguments_forward(&agent, options, sampling_options);

    /* This makes the agent and a private collector use huge pages. Both are short-lived, so fewer
     * page faults are worth the extra memory. */
    setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1", false);
    struct session_setup setup = {.collector_arguments = &collector, .agent_arguments = &agent};
    setup.binaries_root = options_text(options, "symfs", NULL);
    if (!cli_data_dir(options, &setup.data_dir, err) || !session_run(&setup, err))
        return false;
    suggest_next_step(options);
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
    .syntax.groups = {cli_source_options, import_options, sampling_options, collector_options},
    .takes_operands = true,
    .run = run_import,
};
