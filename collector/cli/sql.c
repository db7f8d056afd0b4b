/* farstack sql. */
#include "collector/cli/ask.h"
#include "collector/cli/commands.h"

#define MAX_QUERY_BYTES (16 * MIB)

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
    SCOPED_BUFFER query = {0};
    if (!read_query(options->operands[0], &query, err))
        return false;
    SCOPED(asked) asked = {&sql_question, options, buffer_string(&query)};
    return ask(&asked, err);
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
    .question = &sql_question,
    .takes_operands = true,
    .run = run_sql,
};
