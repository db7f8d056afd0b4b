#include "collector/cli/ask.h"

#include <event2/http.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "collector/cli/common.h"
#include "collector/cli/http_client.h"
#include "collector/http/file_uploads.h"
#include "collector/http/queries.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/options/units.h"

enum {
    DEFAULT_TERMINAL_WIDTH = 80
};

static size_t terminal_width(FILE *out)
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

/* The local zone as a POSIX rule, which the server can follow without a file for it. A zone's file
 * ends with that rule on a line of its own (RFC 8536, section 3.3). The caller frees it. */
static char *copy_zone_rule(void)
{
    const char *zone = getenv("TZ") ?: "/etc/localtime";
    zone += *zone == ':';
    AUTO_FREE char *path =
        string_format("%s/%s", *zone == '/' ? "" : getenv("TZDIR") ?: "/usr/share/zoneinfo", zone);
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

static char *format_target(const struct asked *asked, FILE *out)
{
    struct buffer target = {0};
    buffer_printf(&target, ANSWERS_PATH "%s?width=%zu", asked->question->name, terminal_width(out));
    AUTO_FREE char *zone = copy_zone_rule();
    append_parameter(&target, "tz", zone);
    if (asked->question->remote_format)
        append_parameter(&target, "format", "table");
    ARRAY_EACH (value, asked->options->values)
        if (question_find_option(asked->question, value->spec->name))
            append_parameter(&target, value->spec->name, value->text);
    return buffer_take_string(&target);
}

static bool ask_server(struct asked *asked, FILE *out, struct error *err)
{
    struct buffer sql = {(uint8_t *)asked->sql, asked->sql ? strlen(asked->sql) : 0};
    if (sql.size > FILE_UPLOADS_PIECE_BYTES)
        return error_set(err, ERROR_INPUT, "a query for a server can have at most 1 MiB");
    AUTO_FREE char *target = format_target(asked, out);
    OWNED(http_client) client = http_client_for_server(asked->options, err);
    SCOPED(http_answer) answer = {0};
    log_progress("waiting for the server");
    if (!client || !http_client_query(client, target, asked->sql ? &sql : NULL, &answer, err))
        return false;
    log_progress_end();
    asked->summary = json_incref(answer.summary);
    size_t index;
    const json_t *note;
    json_array_foreach(json_object_get(asked->summary, "notes"), index, note)
        log_info("%s", json_string_value(note) ?: "");
    fwrite(buffer_string(&answer.body), 1, answer.body.size, out);
    return true;
}

static bool ask_source(struct asked *asked, FILE *out, struct error *err)
{
    SCOPED(inquiry)
    inquiry = {asked->options, .out = out, .terminal_width = terminal_width(out),
               .sql = asked->sql};
    if (!cli_source_address(asked->options, &inquiry.address, err) ||
        !question_answer(asked->question, &inquiry, err))
        return false;
    asked->summary = json_incref(inquiry.summary);
    return true;
}

bool ask(struct asked *asked, struct error *err)
{
    const struct options *options = asked->options;
    FILE *out = asked->out ?: stdout;
    if (!http_client_check_options(options, err) ||
        !(options_text(options, "server", NULL) ? ask_server : ask_source)(asked, out, err))
        return false;
    json_int_t omitted = json_integer_value(json_object_get(asked->summary, "omitted_rows"));
    if (omitted > 0 && !options_text(options, "limit", NULL) && fflush(out) == 0)
        log_info("%lld more rows; --limit 0 shows all", omitted);
    return true;
}

void asked_deinit(struct asked *asked)
{
    json_decref(asked->summary);
}
