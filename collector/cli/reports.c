/* The rankings: farstack top, stacks, debuginfo list and debuginfo missing. */
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/query/binaries.h"
#include "shared/log.h"

enum {
    DEFAULT_TABLE_ROWS = 30
};

static const struct option_spec output_options[] = {
    {"format", "FORMAT", "table (default), csv or json"},
    {"limit", "N", "the most rows; 0 for all (default: 30 in a table, else all)", 'n'},
    {0},
};

static const struct option_spec top_options[] = {
    {"by", "KEY", "rank by module, host, service, container, comm, thread, pid, state or a label"},
    {"sort", "COST", "self (default) or total, which includes callees"},
    {0},
};

static const struct option_spec binaries_options[] = {
    {"sort", "COST", "self (default), or total: stacks with an unnamed frame anywhere"},
    {0},
};

struct output {
    struct renderer renderer;
    uint64_t limit;
    struct table table;
};

static bool output_init(struct output *output, const struct options *options, struct error *err)
{
    if (!cli_init_renderer(&output->renderer, options, err))
        return false;
    output->limit = output->renderer.format == RENDER_TABLE ? DEFAULT_TABLE_ROWS : 0;
    return options_count(options, "limit", 0, SIZE_MAX, &output->limit, err);
}

static void output_deinit(struct output *output)
{
    renderer_deinit(&output->renderer);
    table_deinit(&output->table);
}

static void output_write(struct output *output, const struct options *options)
{
    render_table(&output->renderer, &output->table);
    fflush(stdout);
    if (output->table.omitted_rows > 0 && !options_text(options, "limit", NULL))
        log_info("%zu more rows; --limit 0 shows all", output->table.omitted_rows);
}

static bool read_order(const struct options *options, enum report_order *order, struct error *err)
{
    const char *text = options_text(options, "sort", "self");
    *order = strcmp(text, "total") == 0 ? REPORT_BY_TOTAL : REPORT_BY_SELF;
    return *order == REPORT_BY_TOTAL || strcmp(text, "self") == 0 ||
           error_set(err, ERROR_USAGE, "--sort: '%s' is not self or total", text);
}

static void warn_if_ungrouped(const struct profile *profile, const char *key)
{
    ARRAY_EACH (sample, profile->samples)
        if (*names_text(&profile->groups, sample->group))
            return;
    if (profile->samples.count > 0)
        log_warning("none of these samples has a %s '%s'",
                    field_by_name(key) == FIELD_COUNT ? "label" : "value for", key);
}

static bool run_top(const struct options *options, struct error *err)
{
    const char *key = options_text(options, "by", "function");
    bool by_function = strcmp(key, "function") == 0, by_module = strcmp(key, "module") == 0;
    struct profile_request request = {0};
    if (!by_function && !by_module)
        request = (struct profile_request){.group_by = key, .without_stacks = true};

    SCOPED(output) output = {0};
    SCOPED(profile) profile = {0};
    enum report_order order;
    if (!output_init(&output, options, err) || !read_order(options, &order, err) ||
        !cli_load_profile(options, request, &profile, err))
        return false;
    if (by_function) {
        report_functions(&profile, order, output.limit, &output.table);
    } else if (by_module) {
        report_modules(&profile, order, output.limit, &output.table);
    } else {
        warn_if_ungrouped(&profile, key);
        report_groups(&profile, key, output.limit, &output.table);
    }
    output_write(&output, options);
    return true;
}

static bool run_stacks(const struct options *options, struct error *err)
{
    SCOPED(output) output = {0};
    SCOPED(profile) profile = {0};
    if (!output_init(&output, options, err) ||
        !cli_load_profile(options, (struct profile_request){0}, &profile, err))
        return false;
    report_stacks(&profile, output.limit, &output.table);
    output_write(&output, options);
    return true;
}

static bool run_binaries(const struct options *options, bool only_lacking, struct error *err)
{
    SCOPED(output) output = {0};
    SCOPED(profile) profile = {0};
    SCOPED(table) binaries = {0};
    struct binaries_report report = {&binaries, &profile, only_lacking};
    struct profile_request request = {.modules_by_build_id = true};
    if (!output_init(&output, options, err) || !read_order(options, &report.order, err) ||
        !cli_load_profile(options, request, &profile, err))
        return false;
    OWNED(source) source = cli_open_source(options, err);
    if (!source || !source_binaries(source, &binaries, err))
        return false;
    report.limit = only_lacking || options_text(options, "limit", NULL) ? output.limit : 0;
    binaries_report(&report, &output.table);
    output_write(&output, options);
    if (only_lacking && table_row_count(&output.table) > 0)
        log_info("'farstack debuginfo add PATH' gives these their files, and names past samples");
    else if (only_lacking && profile.samples.count > 0)
        log_info("no binary in these samples lacks a file");
    return true;
}

static bool run_list(const struct options *options, struct error *err)
{
    return run_binaries(options, false, err);
}

static bool run_missing(const struct options *options, struct error *err)
{
    return run_binaries(options, true, err);
}

const struct subcommand top_command = {
    .name = "top",
    .brief = "rank functions, modules, hosts, services or labels",
    .syntax.program = "farstack top",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary = "Ranks functions by weight. 'self' is what a function spends itself, and\n"
                      "'total' includes what it calls.",
    .syntax.groups = {cli_source_options, top_options, output_options, filter_options},
    .run = run_top,
};

const struct subcommand stacks_command = {
    .name = "stacks",
    .brief = "rank whole call stacks",
    .syntax.program = "farstack stacks",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary =
        "Ranks call stacks by weight. Each reads from the outermost frame to the leaf.",
    .syntax.groups = {cli_source_options, output_options, filter_options},
    .run = run_stacks,
};

const struct subcommand debuginfo_list_command = {
    .name = "list",
    .brief = "show every binary, where its best file came from and what it lacks",
    .syntax.program = "farstack debuginfo list",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary =
        "Shows all known binaries. Filters choose the samples that the shares are of.",
    .syntax.groups = {cli_source_options, binaries_options, output_options, filter_options},
    .run = run_list,
};

const struct subcommand debuginfo_missing_command = {
    .name = "missing",
    .brief = "rank the binaries that lack files by the weight that stays unnamed",
    .syntax.program = "farstack debuginfo missing",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary =
        "Ranks the sampled binaries that lack files. 'unnamed' is the share of the weight spent "
        "in\n"
        "a binary's unnamed code, and 'in stacks' the share with such a frame anywhere.",
    .syntax.groups = {cli_source_options, binaries_options, output_options, filter_options},
    .run = run_missing,
};
