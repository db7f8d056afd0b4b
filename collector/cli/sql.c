/* farstack sql. */
#include <inttypes.h>

#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/http_client.h"
#include "collector/http/file_uploads.h"
#include "collector/http/sql_queries.h"

#define MAX_QUERY_BYTES (16 * MIB)

static const struct option_spec sql_options[] = {
    {"format", "FORMAT", "table (default), csv or json"},
    {"limit", "N", "the most rows (default: all)", 'n'},
    {0},
};

static bool read_query(const char *operand, struct buffer *query, struct error *err)
{
    if (strcmp(operand, "-") != 0) {
        buffer_append_string(query, operand);
        return true;
    }
    for (size_t size; (size = fread(buffer_reserve(query, BUFSIZ), 1, BUFSIZ, stdin)) > 0;) {
        query->size += size;
        if (query->size > MAX_QUERY_BYTES)
            return error_set(err, ERROR_INPUT, "the query is longer than 16 MiB");
    }
    if (ferror(stdin))
        return error_errno(err, "reading the query from standard input");
    return strlen(buffer_string(query)) == query->size ||
           error_set(err, ERROR_INPUT, "the query holds a NUL byte; save it as UTF-8 text");
}

static bool ask_server(const struct options *options, const struct buffer *query, uint64_t limit,
                       const struct renderer *renderer, struct error *err)
{
    if (query->size > FILE_UPLOADS_PIECE_BYTES)
        return error_set(err, ERROR_INPUT, "a query for a server can have at most 1 MiB");
    AUTO_FREE char *target =
        string_format(SQL_QUERIES_PATH "?format=%s&limit=%" PRIu64 "&width=%zu",
                      options_text(options, "format", "table"), limit, renderer->terminal_width);
    OWNED(http_client) client = http_client_for_server(options, err);
    SCOPED(http_answer) answer = {0};
    if (!client || !http_client_request(client, "POST", target, query, &answer, err))
        return false;
    if (answer.status != HTTP_OK)
        return http_client_blame(client, &answer, err);
    fwrite(answer.body.data, 1, answer.body.size, renderer->out);
    return true;
}

static bool run_sql(const struct options *options, struct error *err)
{
    if (options->operand_count != 1)
        return error_set(err, ERROR_USAGE,
                         "give one query in quotes, or - to read it from standard input, as in: "
                         "farstack sql 'SELECT * FROM hot_stacks LIMIT 10'");
    SCOPED(renderer) renderer = {0};
    SCOPED_BUFFER query = {0};
    uint64_t limit = 0;
    if (!http_client_check_options(options, err) || !cli_init_renderer(&renderer, options, err) ||
        !options_count(options, "limit", 0, SIZE_MAX, &limit, err) ||
        !read_query(options->operands[0], &query, err))
        return false;
    if (options_text(options, "server", NULL))
        return ask_server(options, &query, limit, &renderer, err);
    OWNED(source) source = cli_open_source(options, err);
    return source && source_sql(source, buffer_string(&query), limit, &renderer, err);
}

const struct subcommand sql_command = {
    .name = "sql",
    .brief = "run a read-only SQL query",
    .syntax.program = "farstack sql",
    .syntax.usage = "[OPTIONS] QUERY",
    .syntax.summary =
        "Runs read-only SQL; a QUERY of - is read from standard input. The views are samples,\n"
        "stacks, stack_frames, stack_functions, hot_stacks, hot_functions, hosts, coverage,\n"
        "losses and binaries. 'PRAGMA table_info(VIEW)' lists a view's columns.",
    .syntax.groups = {cli_source_options, http_client_options, sql_options},
    .takes_operands = true,
    .run = run_sql,
};
