/* farstack export. */
#include <sys/stat.h>

#include "collector/cli/ask.h"
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

static const struct option_spec output_options[] = {
    {"output", "FILE", "write to this file instead of standard output", 'o'},
    {0},
};

/* It is created only when there is something to write, so that a failed query leaves an existing
 * file alone. */
struct late_file {
    const char *path;
    FILE *file;
};

static FILE *open_late(struct late_file *late)
{
    return late->file = late->file ?: fopen(late->path, "we");
}

static ssize_t write_late(void *late, const char *bytes, size_t size)
{
    FILE *file = open_late(late);
    return file ? (ssize_t)fwrite(bytes, 1, size, file) : 0;
}

static bool is_the_database(const char *path, const struct options *options)
{
    AUTO_FREE char *database =
        string_format("%s/farstack.db", options_text(options, "data", CLI_DEFAULT_DATA_DIR));
    struct stat a, b;
    return stat(path, &a) == 0 && stat(database, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static bool export_to(struct asked *asked, struct late_file *late, struct error *err)
{
    AUTO_FCLOSE out = fopencookie(late, "w", (cookie_io_functions_t){.write = write_late});
    struct stat status; /* A terminal must be known as one. */
    bool is_device = stat(late->path, &status) == 0 && S_ISCHR(status.st_mode) && open_late(late);
    asked->out = is_device ? late->file : out;
    if (!out)
        return error_errno(err, "preparing %s", late->path);
    if (!ask(asked, err))
        return false;
    if (!open_late(late))
        return error_errno(err, "creating %s", late->path);
    return cli_flush(out, late->path, err) && cli_flush(late->file, late->path, err);
}

/* The format that a file's name implies, or NULL. */
static const char *format_of(const char *path)
{
    static const struct {
        const char *ending, *format;
    } known[] = {{".svg", "svg"}, {".html", "html"}, {".pprof", "pprof"}, {".pb.gz", "pprof"}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (text_ends_with(path, known[i].ending))
            return known[i].format;
    return NULL;
}

/* The last value of an option counts, so --format wins over the file's name. */
static bool complete_options(const struct options *given, const char *path, struct options *options,
                             struct error *err)
{
    const char *format = format_of(path);
    if (format && !options_add(options, question_find_option(&export_question, "format"), format,
                               "--output", err))
        return false;
    ARRAY_EACH (value, given->values)
        if (!options_add(options, value->spec, value->text, value->origin, err))
            return false;
    return true;
}

static bool run_export(const struct options *options, struct error *err)
{
    SCOPED(asked) asked = {&export_question, options};
    struct late_file late = {options_text(options, "output", "-")};
    if (strcmp(late.path, "-") == 0)
        return ask(&asked, err);
    if (is_the_database(late.path, options))
        return error_set(err, ERROR_USAGE, "--output: %s is the database; choose another file",
                         late.path);
    SCOPED(options) completed = {0};
    if (!complete_options(options, late.path, &completed, err))
        return false;
    asked.options = &completed;
    bool succeeded = export_to(&asked, &late, err);
    if (late.file)
        fclose(late.file);
    return succeeded;
}

const struct subcommand export_command = {
    .name = "export",
    .brief = "write folded stacks, pprof, an SVG flame graph or an HTML page",
    .syntax.program = "farstack export",
    .syntax.usage = "[--format FORMAT] [-o FILE] [OPTIONS]",
    .syntax.summary =
        "Writes the selected samples as a file. In the folded format each stack is a\n"
        "line 'thread name;outermost;...;leaf SAMPLES'.",
    .syntax.groups = {output_options},
    .question = &export_question,
    .run = run_export,
};
