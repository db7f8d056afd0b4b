/* farstack status. */
#include "collector/cli/ask.h"
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/http_client.h"
#include "collector/cli/waiting.h"

static const struct option_spec status_options[] = {
    {"wait", NULL, "first wait until no batch, binary or name is pending"},
    {"timeout", "TIME", "fail if --wait takes longer (default: no limit)"},
    {"check", NULL, "exit with 1 on a silent host, lost samples or failing forwarding"},
    {0},
};

static bool check_health(const json_t *summary, struct error *err)
{
    json_int_t silent = json_integer_value(json_object_get(summary, "silent_hosts"));
    json_int_t lost = json_integer_value(json_object_get(summary, "lost_samples"));
    if (silent == 0 && lost == 0)
        return !json_is_true(json_object_get(summary, "is_forwarding_failing")) ||
               error_set(err, ERROR_INPUT, "samples are not reaching ClickHouse");
    SCOPED_BUFFER text = {0};
    if (silent > 0)
        buffer_printf(&text, "%lld %s silent (is farstack-agent running there?)%s", silent,
                      silent == 1 ? "host is" : "hosts are", lost ? ", and " : "");
    if (lost > 0)
        buffer_printf(&text, "%lld %s lost (the table of losses says why)", lost,
                      lost == 1 ? "sample was" : "samples were");
    return error_set(err, ERROR_INPUT, "%s", buffer_string(&text));
}

static bool wait_until_settled(const struct options *options, int64_t timeout_ms, struct error *err)
{
    if (options_text(options, "server", NULL)) {
        OWNED(http_client) client = http_client_for_server(options, err);
        return client && waiting_for_server(client, timeout_ms, err);
    }
    struct source_address address;
    return cli_source_address(options, &address, err) &&
           waiting_for_source(&address, timeout_ms, err);
}

static bool run_status(const struct options *options, struct error *err)
{
    int64_t timeout_ms = WAITING_FOREVER;
    SCOPED(asked) asked = {&status_question, options};
    return http_client_check_options(options, err) &&
           options_duration(options, "timeout", &timeout_ms, err) &&
           (!options_flag(options, "wait") || wait_until_settled(options, timeout_ms, err)) &&
           ask(&asked, err) && cli_flush(stdout, "standard output", err) &&
           (!options_flag(options, "check") || check_health(asked.summary, err));
}

const struct subcommand status_command = {
    .name = "status",
    .brief = "show hosts, losses, stack quality and pending work",
    .syntax.program = "farstack status",
    .syntax.usage = "[--wait] [--check] [OPTIONS]",
    .syntax.summary = "Shows the hosts, what they lost, how their stacks end, and what the\n"
                      "collector has yet to finish.",
    .syntax.groups = {status_options},
    .question = &status_question,
    .run = run_status,
};
