/* farstack export. */
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/query/folded.h"
#include "shared/files.h"

static const struct option_spec export_options[] = {
    {"format", "FORMAT", "folded (default)"},
    {"weight", NULL, "write weights (nanoseconds for clocks) instead of sample counts"},
    {"output", "FILE", "write to this file instead of standard output", 'o'},
    {0},
};

static bool is_the_database(const char *path, const struct options *options)
{
    AUTO_FREE char *database =
        string_format("%s/farstack.db", options_text(options, "data", CLI_DEFAULT_DATA_DIR));
    struct stat a, b;
    return stat(path, &a) == 0 && stat(database, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static bool run_export(const struct options *options, struct error *err)
{
    const char *format = options_text(options, "format", "folded");
    const char *path = options_text(options, "output", "-");
    bool to_stdout = strcmp(path, "-") == 0;
    if (strcasecmp(format, "folded") != 0)
        return error_set(err, ERROR_USAGE, "--format: cannot export '%s'; use folded", format);
    if (!to_stdout && is_the_database(path, options))
        return error_set(err, ERROR_USAGE, "--output: %s is the database; choose another file",
                         path);

    /* Loading comes first, so that a failed query leaves an existing file alone. */
    SCOPED(profile) profile = {0};
    struct profile_request request = {.group_by = field_names[FIELD_THREAD]};
    if (!cli_load_profile(options, request, &profile, err))
        return false;
    AUTO_FCLOSE file = to_stdout ? NULL : fopen(path, "we");
    if (!to_stdout && !file)
        return error_errno(err, "creating %s", path);
    FILE *out = file ? file : stdout;
    struct folded_settings settings = {.weights = options_flag(options, "weight"),
                                       .is_terminal = isatty(fileno(out))};
    folded_write(&profile, settings, out);
    return cli_flush(out, to_stdout ? "standard output" : path, err);
}

const struct subcommand export_command = {
    .name = "export",
    .brief = "write folded stacks for flame graph tools",
    .syntax.program = "farstack export",
    .syntax.usage = "[--format folded] [-o FILE] [OPTIONS]",
    .syntax.summary = "Writes a line 'thread name;outermost;...;leaf SAMPLES' for each stack.",
    .syntax.groups = {cli_source_options, export_options, filter_options},
    .run = run_export,
};
