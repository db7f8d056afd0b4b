/* The commands that print a report.
 *
 * With --data or --clickhouse, the options are parsed into a request here, and the report runs in
 * this process. With --server they are sent unparsed as the parameters of a URL, and the server's
 * query child parses them with the same code (http/query_child.c).
 *
 * Most commands only print their report. `sql`, `status` and `export` do more, and are written out
 * in this file. */
#include <event2/http.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/cli/commands.h"
#include "collector/cli/session.h"
#include "collector/http/file_uploads.h"
#include "collector/http/queries.h"
#include "collector/query/exports.h"
#include "collector/query/report_options.h"
#include "collector/store/directory.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/options/units.h"

#define MAX_SQL_BYTES (16 * MIB)
#define DEFAULT_TERMINAL_WIDTH 80

size_t cli_terminal_width(FILE *out)
{
    if (!isatty(fileno(out)))
        return 0;
    struct winsize size;
    if (ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
        return size.ws_col;
    const char *variable = getenv("COLUMNS");
    uint64_t columns;
    struct error ignored;
    bool is_set = variable && units_parse_count(variable, 1, UINT16_MAX, &columns, &ignored);
    return is_set ? columns : DEFAULT_TERMINAL_WIDTH;
}

/* Returns the local time zone as a POSIX TZ rule, which a server can use without having the zone's
 * file. The rule is the last line of that file (RFC 8536, section 3.3). The caller frees it. */
static char *copy_zone_rule(void)
{
    const char *zone = getenv("TZ") ?: "/etc/localtime";
    if (*zone == ':')
        zone++;
    const char *zones_dir = getenv("TZDIR") ?: "/usr/share/zoneinfo";
    AUTO_FREE char *path = string_format("%s/%s", *zone == '/' ? "" : zones_dir, zone);
    SCOPED_BUFFER file = {0};
    struct error ignored;
    const uint8_t *line = NULL;
    if (file_read(path, MIB, &file, &ignored) && file.size > 2 && file.data[file.size - 1] == '\n')
        line = memrchr(file.data, '\n', --file.size);
    if (line)
        return string_copy_n((const char *)line + 1, (size_t)(file.data + file.size - line) - 1);
    return string_copy(*zone == '/' ? "UTC0" : zone);
}

static void append_parameter(struct buffer *target, const char *name, const char *value)
{
    AUTO_FREE char *encoded = evhttp_uriencode(value, -1, false);
    buffer_printf(target, "&%s=%s", name, encoded);
}

/* Returns the path and parameters of the HTTP request, which the caller frees. The last value of a
 * parameter wins, so the user's options override the default formats that precede them. */
static char *format_target(const struct report_request *request, const struct options *options,
                           size_t width)
{
    struct buffer target = {0};
    buffer_printf(&target, QUERIES_PATH "%s?width=%zu", request->report->name, width);
    AUTO_FREE char *zone = copy_zone_rule();
    append_parameter(&target, "tz", zone);
    if (report_writes_tables(request->report) && !options_text(options, "shape", NULL))
        append_parameter(&target, "format", "table");
    if (request->export_format)
        append_parameter(&target, "format", request->export_format->name);
    ARRAY_EACH (value, options->values)
        if (report_find_option(request->report, value->spec->name))
            append_parameter(&target, value->spec->name, value->text);
    if (request->function)
        append_parameter(&target, "function", request->function);
    return buffer_take_string(&target);
}

static bool run_on_server(struct report_request *request, const struct options *options,
                          struct report_output *output, struct error *err)
{
    struct buffer sql = {.data = (uint8_t *)request->sql, .size = strlen(request->sql ?: "")};
    if (sql.size > FILE_UPLOADS_PIECE_BYTES)
        return error_set(err, ERROR_INPUT, "a query for a server can have at most 1 MiB");
    AUTO_FREE char *target = format_target(request, options, output->terminal_width);
    SCOPED(http_client) client = {0};
    log_progress("waiting for the server");
    if (!http_client_init(&client, options, err) ||
        !http_client_query(&client, target, request->sql ? &sql : NULL, err))
        return false;
    log_progress_end();
    output->summary = json_incref(client.summary);
    size_t index;
    const json_t *note;
    json_array_foreach(json_object_get(output->summary, "notes"), index, note)
        log_info("%s", json_string_value(note) ?: "");
    fwrite(buffer_string(&client.body), 1, client.body.size, output->out);
    return true;
}

static bool run_locally(struct report_request *request, const struct options *options,
                        struct report_output *output, struct error *err)
{
    struct source_address address = {0};
    if (!cli_source_address(options, &address, err) || !report_request_parse(request, options, err))
        return false;
    memory_prefer_huge_pages();
    return report_run(request, &address, output, err);
}

bool cli_run_report(struct report_request *request, const struct options *options,
                    struct report_output *output, struct error *err)
{
    if (!http_client_check_options(options, err))
        return false;
    output->terminal_width = cli_terminal_width(output->out);
    output->logs_notes = true;
    bool is_remote = options_text(options, "server", NULL);
    if (is_remote ? !run_on_server(request, options, output, err)
                  : !run_locally(request, options, output, err))
        return false;
    json_int_t omitted = json_integer_value(json_object_get(output->summary, "omitted_rows"));
    if (omitted > 0 && !options_text(options, "limit", NULL) && fflush(output->out) == 0)
        log_info("%lld more rows; --limit 0 shows all", omitted);
    return true;
}

bool cli_print_report(const struct report *report, const struct options *options, struct error *err)
{
    if (options->operand_count > 1)
        return error_set(err, ERROR_USAGE,
                         "unexpected argument '%s'; name one function, in quotes if it has spaces",
                         options->operands[1]);
    SCOPED(report_request) request = {.report = report, .function = options->operands[0]};
    SCOPED(report_output) output = {.out = stdout};
    return cli_run_report(&request, options, &output, err);
}

static bool read_sql(const char *operand, struct buffer *query, struct error *err)
{
    if (strcmp(operand, "-") != 0) {
        buffer_append_string(query, operand);
        return true;
    }
    for (size_t size; (size = fread(buffer_reserve(query, BUFSIZ), 1, BUFSIZ, stdin)) > 0;) {
        query->size += size;
        if (query->size > MAX_SQL_BYTES)
            return error_set(err, ERROR_INPUT, "the query is longer than 16 MiB");
    }
    if (ferror(stdin))
        return error_errno(err, "reading the query from standard input");
    return strlen(buffer_string(query)) == query->size ||
           error_set(err, ERROR_INPUT, "the query holds a NUL byte; save it as UTF-8 text");
}

static bool run_sql(const struct options *options, struct error *err)
{
    if (options->operand_count != 1)
        return error_set(err, ERROR_USAGE,
                         "give one query in quotes, or - to read it from standard input, as in: "
                         "farstack sql 'SELECT * FROM hot_stacks LIMIT 10'");
    SCOPED_BUFFER query = {0};
    if (!read_sql(options->operands[0], &query, err))
        return false;
    SCOPED(report_request) request = {.report = report_find("sql"), .sql = buffer_string(&query)};
    SCOPED(report_output) output = {.out = stdout};
    return cli_run_report(&request, options, &output, err);
}

const struct subcommand sql_command = {
    .brief = "run a read-only SQL query",
    .syntax.program = "farstack sql",
    .syntax.usage = "[OPTIONS] QUERY",
    .syntax.summary =
        "Runs read-only SQL; a QUERY of - is read from standard input. The views are samples,\n"
        "stacks, stack_frames, stack_functions, hot_stacks, hot_functions, hosts, coverage,\n"
        "losses and binaries. 'PRAGMA table_info(VIEW)' lists a view's columns.",
    .report_name = "sql",
    .takes_operands = true,
    .run = run_sql,
};

static const struct option_spec status_options[] = {
    {"wait", NULL, "first wait until no batch, binary or name is pending"},
    {"timeout", "TIME", "fail if --wait takes longer (default: no limit)"},
    {"check", NULL, "exit with 1 on a silent host, lost samples, failing forwarding or a warning"},
    {0},
};

static bool check_health(const json_t *summary, struct error *err)
{
    if (json_integer_value(json_object_get(summary, "warnings")) > 0)
        return error_set(err, ERROR_INPUT, "the collector needs attention, as its warnings say");
    json_int_t silent = json_integer_value(json_object_get(summary, "silent_hosts"));
    json_int_t lost = json_integer_value(json_object_get(summary, "lost_samples"));
    if (silent == 0 && lost == 0)
        return !json_is_true(json_object_get(summary, "is_forwarding_failing")) ||
               error_set(err, ERROR_INPUT,
                         "samples are not reaching ClickHouse, or are not expiring there");
    SCOPED_BUFFER text = {0};
    if (silent > 0)
        buffer_printf(&text, "%lld %s silent (is farstack-agent running there?)%s", silent,
                      silent == 1 ? "host is" : "hosts are", lost ? ", and " : "");
    if (lost > 0)
        buffer_printf(&text, "%lld %s lost (the table of losses says why)", lost,
                      lost == 1 ? "sample was" : "samples were");
    return error_set(err, ERROR_INPUT, "%s", buffer_string(&text));
}

/* A running collector looks for damage itself, and warns of it. */
static bool check_unattended_directory(const struct options *options, struct error *err)
{
    if (options_text(options, "server", NULL))
        return true;
    struct source_address address = {0};
    if (!cli_source_address(options, &address, err))
        return false;
    return address.clickhouse.url || store_has_collector(address.data_dir) ||
           !store_finds_damage(address.data_dir) ||
           error_set(err, ERROR_INPUT, "the database is damaged; run `farstack check --repair`");
}

static bool wait_until_idle(const struct options *options, int64_t timeout_ms, struct error *err)
{
    SCOPED(http_client) client = {0};
    if (options_text(options, "server", NULL))
        return http_client_init(&client, options, err) &&
               collector_wait(NULL, &client, timeout_ms, err);
    struct source_address address;
    return cli_source_address(options, &address, err) &&
           collector_wait(&address, NULL, timeout_ms, err);
}

static bool run_status(const struct options *options, struct error *err)
{
    int64_t timeout_ms = WAIT_FOREVER;
    if (!http_client_check_options(options, err) ||
        !options_duration(options, "timeout", &timeout_ms, err))
        return false;
    if (options_flag(options, "wait") && !wait_until_idle(options, timeout_ms, err))
        return false;
    SCOPED(report_request) request = {.report = report_find("status")};
    SCOPED(report_output) output = {.out = stdout};
    if (!cli_run_report(&request, options, &output, err) ||
        !cli_flush(stdout, "standard output", err))
        return false;
    return !options_flag(options, "check") ||
           (check_unattended_directory(options, err) && check_health(output.summary, err));
}

const struct subcommand status_command = {
    .brief = "show hosts, losses, stack quality and pending work",
    .syntax.program = "farstack status",
    .syntax.usage = "[--wait] [--check] [OPTIONS]",
    .syntax.summary = "Shows the hosts, what they lost, how their stacks end, and what the\n"
                      "collector has yet to finish.",
    .syntax.groups = {status_options},
    .report_name = "status",
    .run = run_status,
};

static const struct option_spec export_options[] = {
    {"output", "FILE", "write to this file instead of standard output", 'o'},
    {0},
};

/* An output file that is opened at the first write, so a failed report does not truncate it. */
struct lazy_file {
    const char *path;
    FILE *file;
};

static void lazy_file_deinit(struct lazy_file *lazy)
{
    if (lazy->file)
        fclose(lazy->file);
}

static bool lazy_file_open(struct lazy_file *lazy)
{
    if (!lazy->file)
        lazy->file = fopen(lazy->path, "we");
    return lazy->file != NULL;
}

static ssize_t lazy_file_write(void *context, const char *bytes, size_t size)
{
    struct lazy_file *lazy = context;
    return lazy_file_open(lazy) ? (ssize_t)fwrite(bytes, 1, size, lazy->file) : 0;
}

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
    const char *path = options_text(options, "output", "-");
    if (strcmp(path, "-") == 0)
        return cli_print_report(report_find("export"), options, err);
    if (is_the_database(path, options))
        return error_set(err, ERROR_USAGE, "--output: %s is the database; choose another file",
                         path);
    SCOPED(report_request) request = {.report = report_find("export")};
    request.export_format = export_format_for_path(path);

    SCOPED(lazy_file) lazy = {.path = path};
    AUTO_FCLOSE out = fopencookie(&lazy, "w", (cookie_io_functions_t){.write = lazy_file_write});
    if (!out)
        return error_errno(err, "preparing %s", path);
    /* A device bypasses the wrapper stream, so that isatty can recognise a terminal. */
    struct stat status;
    bool is_device = stat(path, &status) == 0 && S_ISCHR(status.st_mode) && lazy_file_open(&lazy);
    SCOPED(report_output) output = {.out = is_device ? lazy.file : out};
    if (!cli_run_report(&request, options, &output, err))
        return false;
    if (!lazy_file_open(&lazy))
        return error_errno(err, "creating %s", path);
    return cli_flush(out, path, err) && cli_flush(lazy.file, path, err);
}

const struct subcommand export_command = {
    .brief = "write folded stacks, pprof, an SVG flame graph or an HTML page",
    .syntax.program = "farstack export",
    .syntax.usage = "[--format FORMAT] [-o FILE] [OPTIONS]",
    .syntax.summary =
        "Writes the selected samples as a file. In the folded format each stack is a\n"
        "line 'thread name;outermost;...;leaf SAMPLES'.",
    .syntax.groups = {export_options},
    .report_name = "export",
    .run = run_export,
};
