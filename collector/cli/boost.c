/* The command `farstack boost`. The collector checks the values, so they are sent as they are. */
#include <strings.h>

#include "collector/cli/commands.h"
#include "collector/cli/http_client.h"
#include "collector/http/boost_routes.h"
#include "collector/table/render.h"
#include "shared/base/log.h"

/* Each of these is also a parameter of the route. */
static const struct option_spec start_options[] = {
    {"frequency", "HZ", "samples per second on each busy CPU", 'F'},
    {"duration", "TIME", "for how long, such as 30s or 5m; at most 6h"},
    {"host", "NAME", "only this host", .repeats = true},
    {"service", "NAME", "only this systemd unit or workload", .repeats = true},
    {"label", "KEY=VALUE", "only processes with this label", .repeats = true},
    {0},
};

static const struct option_spec other_options[] = {
    {"list", NULL, "show the boosts that are running"},
    {"cancel", "ID", "end this boost now"},
    {"format", "FORMAT", "table (default), csv or json"},
    {"server", "URL", "the collector's --http address"},
    {"token-file", "FILE", "holds a token with the role admin"},
    {"tls-ca", "FILE", "the CA of its certificate (default: the system's)"},
    {0},
};

static bool read_format(const struct options *options, enum render_format *format,
                        struct error *err)
{
    static const char *const names[] = {
        [RENDER_TABLE] = "table", [RENDER_CSV] = "csv", [RENDER_JSON] = "json"};
    const char *text = options_text(options, "format", "table");
    for (*format = 0; *format < COUNT_OF(names); (*format)++)
        if (strcasecmp(text, names[*format]) == 0)
            return true;
    return error_set(err, ERROR_USAGE, "--format: '%s' is not table, csv or json", text);
}

static bool check_usage(const struct options *options, struct error *err)
{
    bool lists = options_flag(options, "list"), cancels = options_text(options, "cancel", NULL);
    if (!options_text(options, "server", NULL))
        return error_set(err, ERROR_USAGE,
                         "name the collector, as in --server http://127.0.0.1:7421");
    if (lists && cancels)
        return error_set(err, ERROR_USAGE, "give either --list or --cancel, not both");
    if (!lists && !cancels)
        return (options_text(options, "frequency", NULL) &&
                options_text(options, "duration", NULL)) ||
               error_set(err, ERROR_USAGE,
                         "say how fast and for how long, as in -F 499 --duration 1m");
    for (const struct option_spec *spec = start_options; spec->name; spec++)
        if (options_text(options, spec->name, NULL))
            return error_set(err, ERROR_USAGE, "--%s does not go with --%s", spec->name,
                             lists ? "list" : "cancel");
    return true;
}

static bool send_request(struct http_client *client, const struct options *options,
                         struct error *err)
{
    if (options_flag(options, "list"))
        return http_client_call(client, "GET", BOOSTS_PATH, err);
    SCOPED_BUFFER target = {0};
    buffer_append_string(&target, BOOSTS_PATH);
    const char *id = options_text(options, "cancel", NULL);
    if (id) {
        AUTO_FREE char *encoded = evhttp_uriencode(id, -1, false);
        buffer_printf(&target, "/%s", encoded);
        return http_client_call(client, "DELETE", buffer_string(&target), err);
    }
    char separator = '?';
    for (const struct option_spec *spec = start_options; spec->name; spec++) {
        const struct option_value *value = options_next(options, spec->name, NULL);
        for (; value; value = options_next(options, spec->name, value), separator = '&') {
            AUTO_FREE char *encoded = evhttp_uriencode(value->text, -1, false);
            buffer_printf(&target, "%c%s=%s", separator, spec->name, encoded);
        }
    }
    return http_client_call(client, "POST", buffer_string(&target), err);
}

static void add_member(struct table *table, const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    if (json_is_integer(value))
        table_add_integer(table, json_integer_value(value));
    else
        table_add_text_or_null(table, json_string_value(value) ?: "");
}

static void append_list(struct buffer *text, const json_t *list, const char *prefix)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        buffer_printf(text, "%s%s%s", text->size ? " " : "", prefix,
                      json_string_value(json_array_get(list, i)) ?: "");
}

/* Adds a row for each agent. A running boost gets a row even if no agent is left. */
static void add_rows(struct table *table, const json_t *boost, bool needs_row)
{
    SCOPED_BUFFER processes = {0};
    append_list(&processes, json_object_get(boost, "services"), "service=");
    append_list(&processes, json_object_get(boost, "labels"), "");
    const json_t *agents = json_object_get(boost, "agents");
    for (size_t i = 0; i < MAX(json_array_size(agents), needs_row); i++) {
        const json_t *agent = json_array_get(agents, i);
        add_member(table, boost, "id");
        add_member(table, agent, "host");
        add_member(table, agent, "answer");
        add_member(table, agent, "hz");
        add_member(table, boost, "seconds_left");
        table_add_text(table, processes.size ? buffer_string(&processes) : "all");
        add_member(table, agent, "reason");
    }
}

static void fill_table(struct table *table, const json_t *response)
{
    static const char *const columns[] = {"id",           "host",      "answer", "hz",
                                          "seconds_left", "processes", "reason"};
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        table_add_column(table, columns[i], columns[i], COLUMN_PLAIN);
    const json_t *list = json_object_get(response, "boosts");
    for (size_t i = 0; i < json_array_size(list); i++)
        add_rows(table, json_array_get(list, i), true);
    add_rows(table, response, false);
}

static bool run_boost(const struct options *options, struct error *err)
{
    SCOPED(renderer) renderer = {.out = stdout};
    SCOPED(http_client) client = {0};
    if (!check_usage(options, err) || !read_format(options, &renderer.format, err) ||
        !http_client_init(&client, options, err))
        return false;
    log_progress("waiting for the agents");
    bool succeeded = send_request(&client, options, err);
    log_progress_end();

    /* A boost that no agent has granted is a failure, and their answers say why. */
    SCOPED(table) table = {0};
    fill_table(&table, client.json);
    if (table_row_count(&table) > 0 || (succeeded && renderer.format != RENDER_TABLE)) {
        render_table(&renderer, &table);
        render_finish(&renderer);
    }
    if (!succeeded) {
        fflush(stdout);
        return false;
    }
    if (!cli_flush(stdout, "standard output", err))
        return false;
    const char *id = http_client_text(&client, "id");
    if (options_text(options, "cancel", NULL))
        log_info("boost %s is cancelled", id);
    else if (!options_flag(options, "list"))
        log_info("boost %s ends by itself; --cancel %s ends it sooner", id, id);
    else if (table_row_count(&table) == 0)
        log_info("no boost is running");
    return true;
}

const struct subcommand boost_command = {
    .brief = "sample a service or some hosts at a higher rate for a while",
    .syntax.program = "farstack boost",
    .syntax.usage = "--server URL (-F HZ --duration TIME [OPTIONS] | --list | --cancel ID)",
    .syntax.summary =
        "Has the collector's agents sample faster for a while, and lists their answers. Without\n"
        "--host, --service or --label, it boosts every process of every host. Each agent caps the\n"
        "rate at its own --max-boost.",
    .syntax.groups = {start_options, other_options},
    .run = run_boost,
};
