/* farstack sql. */
#include "collector/cli/commands.h"
#include "collector/cli/common.h"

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

static bool run_sql(const struct options *options, struct error *err)
{
    if (options->operand_count != 1)
        return error_set(err, ERROR_USAGE,
                         "give one query in quotes, or - to read it from standard input, as in: "
                         "farstack sql 'SELECT * FROM hot_stacks LIMIT 10'");
    SCOPED(renderer) renderer = {0};
    SCOPED_BUFFER query = {0};
    uint64_t limit = 0;
    if (!cli_init_renderer(&renderer, options, err) ||
        !options_count(options, "limit", 0, SIZE_MAX, &limit, err) ||
        !read_query(options->operands[0], &query, err))
        return false;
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
    .syntax.groups = {cli_source_options, sql_options},
    .takes_operands = true,
    .run = run_sql,
};
