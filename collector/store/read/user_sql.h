/* Runs SQL that a user wrote. The SQL can read this one database, and can do nothing else. */
#pragma once
#include "collector/profile/source.h"
#include "collector/store/sqlite/db.h"

bool user_sql_run(sqlite3 *db, const struct sql_request *request, struct renderer *renderer,
                  struct error *err);
