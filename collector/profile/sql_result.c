#include "collector/profile/sql_result.h"

#include <inttypes.h>
#include <sys/resource.h>

enum {
    /* A long result is rendered in parts of at most about this size, to bound the memory used. */
    PART_ROWS = 4096,
    PART_BYTES = 4 << 20,
    PREVIEW_BYTES = 16 << 20,
    PREVIEW_MEMORY_SHARE = 8, /* A preview takes at most 1/8 of the process's memory. */
    MIN_PREVIEW_ROWS = 100,   /* A statement gets these even if earlier ones took all the bytes. */
    CELL_BYTES = 8,           /* About what a cell takes in JSON, besides its text. */
};

void sql_result_deinit(struct sql_result *result)
{
    table_deinit(&result->table);
}

size_t sql_result_preview_bytes(void)
{
    struct rlimit limit = {RLIM_INFINITY};
    getrlimit(RLIMIT_DATA, &limit);
    return MIN(PREVIEW_BYTES, limit.rlim_cur / PREVIEW_MEMORY_SHARE);
}

bool sql_result_next_statement(struct sql_result *result)
{
    table_deinit(&result->table);
    result->table = (struct table){0};
    result->shown_rows = 0;
    result->statement_count++;
    uint64_t chosen = result->request->choices.statement;
    return !chosen || chosen == result->statement_count;
}

bool sql_result_begin(struct sql_result *result, struct error *err)
{
    const struct sql_choices *choices = &result->request->choices;
    if (choices->order_column > result->table.columns.count)
        return error_set(err, ERROR_USAGE, "--order-by: the result has no column %" PRIu64,
                         choices->order_column);
    result->preview_bytes = sql_result_preview_bytes();
    if (result->renderer->tables_written > 0 && result->renderer->format != RENDER_JSON)
        fputc('\n', result->renderer->out);
    return true;
}

bool sql_result_wants_row(const struct sql_result *result)
{
    size_t limit = result->request->limit;
    return !result->table.is_cut && (!limit || result->shown_rows < limit) &&
           !ferror(result->renderer->out);
}

static size_t row_bytes(const struct table *table, size_t row)
{
    size_t bytes = table->columns.count * CELL_BYTES;
    for (size_t column = 0; column < table->columns.count; column++) {
        const struct cell *cell = table_cell(table, row, column);
        if (cell->type == CELL_TEXT)
            bytes += strlen(table_text(table, cell));
    }
    return bytes;
}

static bool limits_rows(const struct sql_request *request)
{
    return request->is_restricted && !request->choices.wants_all_rows &&
           !request->choices.is_preview;
}

/* Counts the row as shown. If a preview has no room for it, the table is cut there instead. */
static bool show_row(struct sql_result *result, size_t row, struct error *err)
{
    if (result->request->choices.is_preview) {
        bool is_full = result->total_bytes >= result->preview_bytes;
        if (result->shown_rows >= (is_full ? MIN_PREVIEW_ROWS : RESTRICTED_SQL_ROWS)) {
            table_keep_rows(&result->table, row);
            result->table.is_cut = true;
            return true;
        }
        result->total_bytes += row_bytes(&result->table, row);
    }
    result->shown_rows++;
    if (++result->total_rows > RESTRICTED_SQL_ROWS && limits_rows(result->request))
        return error_set(err, ERROR_INPUT,
                         "the result has more than %d rows; add a LIMIT, or give --all-rows",
                         RESTRICTED_SQL_ROWS);
    return true;
}

static void sort_rows(struct sql_result *result)
{
    const struct sql_choices *choices = &result->request->choices;
    table_sort(&result->table, choices->order_column - 1, choices->is_descending);
}

/* Drops the rows that cannot be among the first, so that sorting a huge result takes little memory.
 * One row more than can be shown stays, to tell that there are more. */
static void prune_unsorted_rows(struct sql_result *result)
{
    const struct sql_request *request = result->request;
    size_t most = request->limit ?: SIZE_MAX;
    if (request->choices.is_preview || limits_rows(request))
        most = MIN(most, RESTRICTED_SQL_ROWS + 1);
    if (table_row_count(&result->table) / 2 >= MAX(most, PART_ROWS)) {
        sort_rows(result);
        table_keep_rows(&result->table, most);
    }
}

bool sql_result_end_row(struct sql_result *result, struct error *err)
{
    struct table *table = &result->table;
    if (result->request->choices.order_column) {
        prune_unsorted_rows(result);
        return true;
    }
    if (!show_row(result, table_row_count(table) - 1, err))
        return false;
    if (table_row_count(table) >= PART_ROWS || table->text.size >= PART_BYTES) {
        render_part(result->renderer, table);
        table_clear_rows(table);
    }
    return true;
}

bool sql_result_end(struct sql_result *result, struct error *err)
{
    struct table *table = &result->table;
    if (result->request->choices.order_column) {
        sort_rows(result);
        for (size_t row = 0; row < table_row_count(table) && sql_result_wants_row(result); row++)
            if (!show_row(result, row, err))
                return false;
        table_keep_rows(table, result->shown_rows);
    }
    render_table(result->renderer, table);
    return true;
}

void sql_result_abandon(struct sql_result *result)
{
    if (table_row_count(&result->table) > 0 && !result->request->choices.order_column)
        render_part(result->renderer, &result->table);
}

bool sql_result_blame_statement(const struct sql_result *result, struct error *err)
{
    if (result->statement_count > 1)
        error_wrap(err, "statement %zu", result->statement_count);
    return false;
}

bool sql_result_finish(const struct sql_result *result, struct error *err)
{
    if (result->statement_count == 0)
        return error_set(err, ERROR_USAGE,
                         "the query is empty; try 'SELECT * FROM hot_stacks LIMIT 10'");
    if (result->request->choices.statement > result->statement_count)
        return error_set(err, ERROR_USAGE, "--statement: the query has only %zu",
                         result->statement_count);
    return true;
}
