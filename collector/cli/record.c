/* The commands `farstack record` and `farstack import`. Each turns its options into arguments for
 * an agent, and has session.c run that agent.
 *
 * Afterwards they add the companion files that the recorded binaries are missing, if nearby_files.c
 * finds them. */
#include "collector/cli/commands.h"
#include "collector/cli/nearby_files.h"
#include "collector/cli/session.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/options/sampling_options.h"

#define DEFAULT_HZ "499"
/* How much of the end of a recording is searched for a runtime's frames. */
#define RUNTIME_SEARCH_S 60

/* `record` and `import` pass these options on to the collector, if they start one. */
static const struct option_spec collector_options[] = {
    {"debug-dir", "DIR", "also look for debug files here", .repeats = true},
    {"debuginfod", "URL", "ask this server for them, as well as $DEBUGINFOD_URLS", .repeats = true},
    {0},
};

struct recording {
    struct session_setup session;
    struct nearby_files nearby;
    bool is_live;
};

static void recording_deinit(struct recording *recording)
{
    strings_deinit(&recording->session.collector_arguments);
    strings_deinit(&recording->session.agent_arguments);
    nearby_files_deinit(&recording->nearby);
}

static bool upload_companions(void *context, struct http_client *collector, struct error *err)
{
    const struct recording *recording = context;
    ARRAY_EACH (path, recording->nearby.found.list) {
        if (http_client_upload(collector, *path, err))
            continue;
        if (err->kind != ERROR_INPUT)
            return error_wrap(err, "adding %s", *path);
        log_warning("%s: %s", *path, err->text);
    }
    return true;
}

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

/* Turns each option that the user gave and that `table` declares into a child's argument. */
static void forward(struct strings *arguments, const struct options *options,
                    const struct option_spec *table)
{
    ARRAY_EACH (value, options->values)
        for (const struct option_spec *spec = table; spec->name; spec++)
            if (value->spec == spec)
                STRINGS_ADD(arguments, "--%s%s%s", spec->name, spec->argument ? "=" : "",
                            spec->argument ? value->text : "");
}

/* Returns whether the latest samples have a runtime's frames. This only chooses the advice that
 * follows a recording, so a failure counts as no. */
static bool has_runtime_frames(const char *data_dir, int64_t since)
{
    struct error ignored;
    OWNED(source) source = source_create(&(struct source_address){data_dir}, &ignored);
    struct filter filter = {.has_since = true, .since = since};
    struct profile_request request = {&filter, PROFILE_LEAVES};
    SCOPED(profile) profile = {0};
    return source && source_profile(source, &request, &profile, &ignored) && profile.languages;
}

/* Runs the agent, and then uploads the debuglink, dwz and dwo files that the binaries lack. Such a
 * file can refer to further files, so the search repeats until it finds nothing new. */
static bool record(struct recording *recording, const struct options *options, struct error *err)
{
    struct session_setup *session = &recording->session;
    forward(&session->collector_arguments, options, collector_options);
    if (!cli_data_dir(options, &session->data_dir, err))
        return false;
    int64_t start = clock_wall_s();
    do {
        if (!session_run(session, err) ||
            !nearby_files_search(&recording->nearby, session->data_dir, err))
            return false;
        session->task = upload_companions;
        session->context = recording;
    } while (recording->nearby.found.list.count > 0);

    SCOPED_BUFFER data_option = {0};
    if (options_text(options, "data", NULL)) {
        buffer_append_string(&data_option, " --data ");
        append_shell_word(&data_option, session->data_dir);
    }
    bool has_runtime =
        recording->is_live &&
        has_runtime_frames(session->data_dir, MAX(start, clock_wall_s() - RUNTIME_SEARCH_S));
    log_info("to see the hot functions, run: farstack top%s%s", buffer_string(&data_option),
             has_runtime ? " --frames runtime" : "");
    return true;
}

static bool run_record(const struct options *options, struct error *err)
{
    SCOPED(recording)
    recording = {.session.is_terminal_free = options->operand_count == 0, .is_live = true};
    struct strings *arguments = &recording.session.agent_arguments;
    if (!options_text(options, "frequency", NULL))
        STRINGS_ADD(arguments, "--frequency=" DEFAULT_HZ);
    forward(arguments, options, live_options);
    forward(arguments, options, sampling_options);
    if (options->operand_count > 0)
        STRINGS_ADD(arguments, "--");
    for (size_t i = 0; i < options->operand_count; i++)
        STRINGS_ADD(arguments, "%s", options->operands[i]);
    return record(&recording, options, err);
}

const struct subcommand record_command = {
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
    SCOPED(recording) recording = {.nearby.root = options_text(options, "symfs", NULL)};
    STRINGS_ADD(&recording.session.agent_arguments, "--import=%s", options->operands[0]);
    forward(&recording.session.agent_arguments, options, import_options);
    forward(&recording.session.agent_arguments, options, sampling_options);

    /* This makes the agent and the collector that we start use huge pages. Both are short-lived, so
     * fewer page faults are worth the extra memory. */
    setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1", false);
    return record(&recording, options, err);
}

const struct subcommand import_command = {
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
