/* Takes the rows of a user's SQL from either database. It sorts and limits them as the request
 * says, and renders them.
 *
 * For each statement, call sql_result_next_statement. If the statement is to run, add its columns
 * to `table` and call sql_result_begin. Then add each row's cells and call sql_result_end_row, for
 * as long as sql_result_wants_row, and finally call sql_result_end or sql_result_abandon. */
#pragma once
#include "collector/profile/source.h"

/* The caller sets the first two members and zeroes the rest. */
struct sql_result {
    const struct sql_request *request;
    struct renderer *renderer;

    struct table table; /* The current statement's rows that have not been rendered. */
    size_t statement_count;
    size_t shown_rows;              /* Those of the current statement. */
    size_t total_rows, total_bytes; /* Those of all statements. */
    size_t preview_bytes;
};

void sql_result_deinit(struct sql_result *result);

/* Counts a statement, and returns whether it is to run. */
bool sql_result_next_statement(struct sql_result *result);
bool sql_result_begin(struct sql_result *result, struct error *err);
bool sql_result_wants_row(const struct sql_result *result);
bool sql_result_end_row(struct sql_result *result, struct error *err);
bool sql_result_end(struct sql_result *result, struct error *err);
/* Renders the rows that were read before a failure, but leaves the result unfinished: a JSON array
 * gets no closing bracket. */
void sql_result_abandon(struct sql_result *result);

/* Says in the error which statement has failed, unless it is the first. Returns false. */
bool sql_result_blame_statement(const struct sql_result *result, struct error *err);
/* Call this after the last statement. It fails if none has run. */
bool sql_result_finish(const struct sql_result *result, struct error *err);

/* Returns about how many bytes of rows a preview shows. */
size_t sql_result_preview_bytes(void);
