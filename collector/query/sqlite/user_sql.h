/* Runs SQL that a user wrote, and lets it only read the one database. See source_sql. */
#pragma once
#include <sqlite3.h>

#include "collector/query/render.h"

bool user_sql_run(sqlite3 *db, const char *text, size_t limit, struct renderer *renderer,
                  struct error *err);
