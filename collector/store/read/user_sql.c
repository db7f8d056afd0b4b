/* A read-only connection does not make SQL harmless: ATTACH and VACUUM INTO can still create files,
 * and temporary tables can fill the disk. An authorizer therefore allows only the actions that
 * reading needs.
 *
 * This file calls SQLite directly and not through db.h, because a user's statements must not be
 * cached, and their errors need different messages. */
#include "collector/store/read/user_sql.h"

#include <sys/resource.h>

#include "collector/profile/sql_result.h"
#include "collector/profile/sql_text.h"
#include "collector/store/read/query_watch.h"
#include "collector/store/sqlite/database.h"
#include "shared/base/text.h"

enum {
    RESTRICTED_HEAP_MIB = 256,
    RESTRICTED_VALUE_MIB = 16,
};

static void finalize(sqlite3_stmt **statement)
{
    sqlite3_finalize(*statement);
}

#define AUTO_FINALIZE __attribute__((cleanup(finalize)))

static bool is_listed(const char *word, const char *const *list)
{
    while (*list && sqlite3_stricmp(*list, word) != 0)
        list++;
    return *list != NULL;
}

static bool is_reading_pragma(const char *name, const char *argument)
{
    static const char *const inspections[] = {
        "collation_list", "compile_options", "database_list",   "foreign_key_list",
        "function_list",  "index_info",      "index_list",      "index_xinfo",
        "module_list",    "pragma_list",     "integrity_check", "quick_check",
        "table_info",     "table_list",      "table_xinfo",     NULL,
    };
    static const char *const settings[] = {
        "application_id", "auto_vacuum",  "data_version", "encoding",
        "freelist_count", "journal_mode", "page_count",   "schema_version",
        "user_version",   "page_size",    NULL,
    };
    return is_listed(name, inspections) || (!argument && is_listed(name, settings));
}

static int authorize(void *was_denied, int action, const char *first, const char *second,
                     const char *database, const char *view)
{
    (void)database, (void)view;
    static const char *const unsafe_functions[] = {"load_extension", "fts3_tokenizer", NULL};
    /* SQLite requests an update of the schema table when it sets up a table-valued function such as
     * json_each. run_statement still refuses a real update, because it is not read-only. */
    bool is_allowed = action == SQLITE_SELECT || action == SQLITE_READ ||
                      action == SQLITE_RECURSIVE ||
                      (action == SQLITE_FUNCTION && !is_listed(second, unsafe_functions)) ||
                      (action == SQLITE_PRAGMA && is_reading_pragma(first, second)) ||
                      (action == SQLITE_UPDATE && strcmp(first, "sqlite_master") == 0);
    *(bool *)was_denied |= !is_allowed;
    return is_allowed ? SQLITE_OK : SQLITE_DENY;
}

static bool refuse_writing(struct error *err)
{
    return error_set(
        err, ERROR_INPUT,
        "SQL is read-only here; use SELECT, or open a copy of the database with sqlite3");
}

/* Returns whether the process may run out of memory before SQLite reaches its own limit. */
static bool has_little_memory(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_DATA, &limit) == 0 && limit.rlim_cur < 2 * RESTRICTED_HEAP_MIB * MIB;
}

/* If the error is about a name, lists the names that there are. */
static void list_known_names(sqlite3 *db, const char *statement, struct error *err)
{
    bool is_table = text_starts_with(err->text, "no such table");
    if (!is_table && !strstr(err->text, " column"))
        return;
    AUTO_FINALIZE sqlite3_stmt *rows = NULL;
    sqlite3_prepare_v2(
        db,
        "SELECT t.name, c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c "
        "WHERE t.type IN ('table', 'view') AND t.name NOT GLOB 'sqlite_*' "
        "ORDER BY t.name, c.cid",
        -1, &rows, NULL);
    SCOPED(sql_catalog) catalog = {0};
    while (rows && sqlite3_step(rows) == SQLITE_ROW)
        sql_catalog_add(&catalog, db_text(rows, 0), db_text(rows, 1));
    if (is_table)
        sql_catalog_list_views(&catalog, err);
    else
        sql_catalog_list_columns(&catalog, statement, SQL_SQLITE, err);
}

static bool describe_failure(sqlite3 *db, const char *statement, bool was_denied, struct error *err)
{
    if (was_denied || strstr(sqlite3_errmsg(db), "because it is a view"))
        return refuse_writing(err);
    if (sqlite3_errcode(db) == SQLITE_CORRUPT ||
        (sqlite3_errcode(db) == SQLITE_NOMEM && has_little_memory())) {
        database_error(db, err);
        return error_wrap(err, "running the query");
    }
    if (sqlite3_hard_heap_limit64(-1) > 0 &&
        (sqlite3_errcode(db) == SQLITE_NOMEM || sqlite3_errcode(db) == SQLITE_TOOBIG))
        return error_set(
            err, ERROR_INPUT,
            "the query needs more than %d MiB of memory, or %d MiB for one value; narrow it",
            RESTRICTED_HEAP_MIB, RESTRICTED_VALUE_MIB);
    if (sqlite3_errcode(db) != SQLITE_ERROR)
        return error_set(err, ERROR_SYSTEM, "running the query: %s", sqlite3_errmsg(db));
    error_set(err, ERROR_INPUT, "%s", sqlite3_errmsg(db));
    list_known_names(db, statement, err);
    return false;
}

static void copy_cell(sqlite3_stmt *row, int column, struct table *table)
{
    switch (sqlite3_column_type(row, column)) {
    case SQLITE_INTEGER:
        table_add_integer(table, db_int(row, column));
        break;
    case SQLITE_FLOAT:
        table_add_real(table, sqlite3_column_double(row, column));
        break;
    case SQLITE_TEXT: {
        const char *text = db_text(row, column);
        table_add_text_n(table, text, (size_t)sqlite3_column_bytes(row, column));
        break;
    }
    case SQLITE_BLOB: {
        struct cursor blob = db_blob(row, column);
        AUTO_FREE char *hex = NEW_ARRAY(char, 2 * blob.left + 1);
        text_to_hex(blob.at, blob.left, hex);
        table_add_text(table, hex);
        break;
    }
    default:
        table_add_null(table);
    }
}

static bool run_statement(sqlite3 *db, const char *statement, struct sql_result *result,
                          const bool *was_denied, struct error *err)
{
    AUTO_FINALIZE sqlite3_stmt *rows = NULL;
    if (sqlite3_prepare_v2(db, statement, -1, &rows, NULL) != SQLITE_OK)
        return describe_failure(db, statement, *was_denied, err);
    if (!rows) /* SQLite also takes a byte order mark for white space. */
        return true;
    /* SQLite says that PRAGMA journal_mode writes even when it only reads the mode, so a
     * statement that returns columns is left to the authorizer. */
    if (!sqlite3_stmt_readonly(rows) && sqlite3_column_count(rows) == 0)
        return refuse_writing(err);
    for (int i = 0; i < sqlite3_column_count(rows); i++)
        sql_result_add_column(&result->table, sqlite3_column_name(rows, i));
    if (!sql_result_begin(result, err))
        return false;
    while (sql_result_wants_row(result)) {
        int status = sqlite3_step(rows);
        if (status == SQLITE_DONE)
            break;
        if (status != SQLITE_ROW) {
            sql_result_abandon(result);
            return describe_failure(db, statement, *was_denied, err);
        }
        for (int i = 0; i < sqlite3_column_count(rows); i++)
            copy_cell(rows, i, &result->table);
        if (!sql_result_end_row(result, err))
            return false;
    }
    return sql_result_end(result, err);
}

static bool run_statements(sqlite3 *db, const struct sql_request *request,
                           struct renderer *renderer, const bool *was_denied, struct error *err)
{
    SCOPED(sql_result) result = {request, renderer};
    for (const char *text = request->text;;) {
        AUTO_FREE char *statement = sql_copy_statement(&text, SQL_SQLITE);
        if (!statement)
            return sql_result_finish(&result, err);
        if (sql_result_next_statement(&result) &&
            !run_statement(db, statement, &result, was_denied, err))
            return sql_result_blame_statement(&result, err);
    }
}

bool user_sql_run(sqlite3 *db, const struct sql_request *request, struct renderer *renderer,
                  struct error *err)
{
    bool was_denied = false;
    if (request->is_restricted) {
        sqlite3_hard_heap_limit64((int64_t)(RESTRICTED_HEAP_MIB * MIB));
        sqlite3_limit(db, SQLITE_LIMIT_LENGTH, RESTRICTED_VALUE_MIB * MIB);
        sqlite3_limit(db, SQLITE_LIMIT_ATTACHED, 0);
    }
    sqlite3_set_authorizer(db, authorize, &was_denied);
    struct query_watch watch;
    query_watch_begin(&watch, db);
    bool succeeded = run_statements(db, request, renderer, &was_denied, err);
    if (query_watch_end(&watch) && (!succeeded || ferror(renderer->out)))
        succeeded = error_set(err, ERROR_INPUT,
                              "the query was stopped, because the collector's write-ahead log grew "
                              "too large while it ran; narrow it, or run it on a copy from "
                              "`farstack backup`");
    sqlite3_set_authorizer(db, NULL, NULL);
    return succeeded;
}
