/* farstack status. */
#include <inttypes.h>

#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/data_dir.h"
#include "collector/query/moment.h"
#include "shared/clock.h"

enum {
    DEFAULT_SILENT_AFTER_MS = 2 * 60 * 1000
};

static const struct option_spec status_options[] = {
    {"wait", NULL, "first wait until no batch, binary or name is pending"},
    {"timeout", "TIME", "fail if --wait takes longer (default: no limit)"},
    {"check", NULL, "exit with 1 if a host is silent or samples were lost"},
    {"silent-after", "TIME", "a host is silent after this long (default: 2m)"},
    {"since", "TIME", "only count losses from this age or time on"},
    {"format", "FORMAT", "table (default), json, or csv for the hosts alone"},
    {0},
};

static void print_sections(struct renderer *renderer, const struct status *status)
{
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++) {
        const struct table *table = &status->sections[i];
        if (renderer->format == RENDER_JSON)
            printf("%s\"%s\": ", i ? ", " : "{", status_section_names[i]);
        else
            printf("%s%s:%s\n", i ? "\n" : "", status_section_names[i],
                   table_row_count(table) ? "" : " none");
        render_table(renderer, table);
    }
    if (renderer->format == RENDER_JSON)
        puts("}");
}

static bool check_health(const struct status *status, struct error *err)
{
    if (status->silent_hosts == 0 && status->lost_samples == 0)
        return true;
    SCOPED_BUFFER text = {0};
    if (status->silent_hosts > 0)
        buffer_printf(&text, "%" PRId64 " %s silent (is farstack-agent running there?)%s",
                      status->silent_hosts, status->silent_hosts == 1 ? "host is" : "hosts are",
                      status->lost_samples ? ", and " : "");
    if (status->lost_samples > 0)
        buffer_printf(&text, "%" PRId64 " %s lost (the table of losses says why)",
                      status->lost_samples,
                      status->lost_samples == 1 ? "sample was" : "samples were");
    return error_set(err, ERROR_INPUT, "%s", buffer_string(&text));
}

static bool run_status(const struct options *options, struct error *err)
{
    SCOPED(renderer) renderer = {0};
    struct status_request request = {.losses_since = INT64_MIN};
    int64_t silent_after_ms = DEFAULT_SILENT_AFTER_MS, timeout_ms = DATA_DIR_NO_TIMEOUT;
    const char *data_dir, *since = options_text(options, "since", NULL);
    if (!cli_init_renderer(&renderer, options, err) || !cli_data_dir(options, &data_dir, err) ||
        !options_duration(options, "silent-after", &silent_after_ms, err) ||
        !options_duration(options, "timeout", &timeout_ms, err))
        return false;
    if (since && !moment_parse(since, clock_wall_s(), &request.losses_since, err))
        return options_blame(options, "since", err);
    if (options_flag(options, "wait") && !data_dir_wait_until_settled(data_dir, timeout_ms, err))
        return false;

    request.silent_before = clock_wall_s() - silent_after_ms / 1000;
    OWNED(source) source = cli_open_source(options, err);
    SCOPED(status) status = {0};
    if (!source || !source_status(source, &request, &status, err))
        return false;
    if (renderer.format == RENDER_CSV)
        render_table(&renderer, &status.sections[STATUS_HOSTS]);
    else
        print_sections(&renderer, &status);
    return cli_flush(stdout, "standard output", err) &&
           (!options_flag(options, "check") || check_health(&status, err));
}

const struct subcommand status_command = {
    .name = "status",
    .brief = "show hosts, losses, stack quality and pending work",
    .syntax.program = "farstack status",
    .syntax.usage = "[--wait] [--check] [OPTIONS]",
    .syntax.summary = "Shows the hosts, what they lost, how their stacks end, and what the\n"
                      "collector has yet to finish.",
    .syntax.groups = {cli_source_options, status_options},
    .run = run_status,
};
