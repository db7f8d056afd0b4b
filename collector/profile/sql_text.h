/* Reads just enough of a user's SQL to find its statements, and to help with an unknown name. */
#pragma once
#include "collector/profile/names.h"
#include "shared/base/buffer.h"

enum sql_dialect {
    SQL_SQLITE,
    SQL_CLICKHOUSE,
};

/* Returns a copy of the next statement without its semicolon, and moves *text past it. Returns NULL
 * if only white space, comments and semicolons are left. */
char *sql_copy_statement(const char **text, enum sql_dialect dialect);

/* A database's tables and views. A zeroed struct has none. */
struct sql_catalog {
    struct names tables;
    ARRAY(struct buffer) columns; /* For each table, its columns with ", " between them. */
};

void sql_catalog_deinit(struct sql_catalog *catalog);
void sql_catalog_add(struct sql_catalog *catalog, const char *table, const char *column);

/* These append a list to the text of an error, and shorten that text if both do not fit. */
void sql_catalog_list_views(const struct sql_catalog *catalog, struct error *err);
/* Lists the columns of the tables that the statement names, or the views if it names none. */
void sql_catalog_list_columns(const struct sql_catalog *catalog, const char *statement,
                              enum sql_dialect dialect, struct error *err);
