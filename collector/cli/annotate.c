/* The command `farstack annotate`.
 *
 * --source-dir names directories on this machine, and is not a parameter of the HTTP route. With
 * --server, the command therefore fetches the rows as JSON and adds the source to them itself. */
#include "collector/cli/commands.h"
#include "collector/query/annotation.h"
#include "collector/query/report_options.h"
#include "shared/base/log.h"

static const struct option_spec annotate_options[] = {
    {"source-dir", "DIR", "look for source files under this directory", .repeats = true},
    {0},
};

static bool fetch_rows(const struct report_request *wanted, const struct options *options,
                       struct annotation *annotation, struct error *err)
{
    const char *const replaced[][2] = {{"format", "json"},
                                       {"shape", "objects"},
                                       {"limit", "0"},
                                       {"own-source", "1"},
                                       {"asm", annotation->shows_instructions ? "1" : "0"}};
    SCOPED(options) sent = {0};
    ARRAY_EACH (value, options->values)
        if (!options_add(&sent, value->spec, value->text, value->origin, err))
            return false;
    for (size_t i = 0; i < COUNT_OF(replaced); i++)
        if (!options_add(&sent, report_find_option(wanted->report, replaced[i][0]), replaced[i][1],
                         "annotate", err))
            return false;

    AUTO_FREE char *text = NULL;
    size_t size = 0;
    SCOPED(report_request) request = {.report = wanted->report, .function = wanted->function};
    SCOPED(report_output) output = {.out = open_memstream(&text, &size)};
    if (!output.out)
        return error_errno(err, "preparing for the server's answer");
    bool is_fetched = cli_run_report(&request, &sent, &output, err);
    fclose(output.out);
    if (!is_fetched)
        return false;
    json_auto_t *rows = json_loadb(text, size, 0, NULL);
    annotation_read(annotation, rows);
    return json_is_array(rows) ||
           error_set(err, ERROR_SYSTEM, "the server's answer is not a list of rows");
}

static bool annotate_with_own_source(const struct report *report, const struct options *options,
                                     struct error *err)
{
    SCOPED(report_request) request = {.report = report, .function = options->operands[0]};
    if (!report_request_parse(&request, options, err))
        return false;
    SCOPED(annotation) annotation = {.shows_instructions = request.shows_instructions};
    if (!fetch_rows(&request, options, &annotation, err))
        return false;
    OWNED(source_search) search = source_search_create(NULL, false);
    SCOPED(names) notes = {0};
    annotation_add_source(&annotation, search, &notes);
    ARRAY_EACH (note, notes.list)
        log_info("%s", *note);
    SCOPED(annotation) instructions = {.shows_instructions = true};
    if (request.format == RENDER_TABLE && annotation_needs_instructions(&annotation) &&
        !fetch_rows(&request, options, &instructions, err))
        return false;
    SCOPED(renderer) renderer = {stdout, request.format, cli_terminal_width(stdout), request.shape};
    annotation_write(&annotation, &instructions, request.function, request.limit, &renderer);
    render_finish(&renderer);
    return true;
}

static bool run_annotate(const struct options *options, struct error *err)
{
    const struct report *report = report_find("annotate");
    if (!source_search_use_dirs(options, err))
        return false;
    if (options->operand_count == 1 && options_text(options, "server", NULL) &&
        options_text(options, "source-dir", NULL))
        return annotate_with_own_source(report, options, err);
    return cli_print_report(report, options, err);
}

const struct subcommand annotate_command = {
    .brief = "show a function's source or instructions with their costs",
    .syntax.program = "farstack annotate",
    .syntax.usage = "[--source-dir DIR]... [--asm] [OPTIONS] FUNCTION",
    .syntax.summary =
        "Lists a function's source with the cost of each line, and of the code inlined there.\n"
        "'self' and 'total' are parts of all samples, and 'total' includes what a line calls.\n"
        "'share' is a part of the time in the function's own instructions. Source comes from\n"
        "--source-dir, 'farstack debuginfo add --sources' or $DEBUGINFOD_URLS. Without it, the\n"
        "lines are followed by the instructions. --limit keeps the costliest rows.",
    .syntax.groups = {annotate_options},
    .report_name = "annotate",
    .takes_operands = true,
    .run = run_annotate,
};
