/* Runs SQL that a user wrote, and lets it only read the one database. */
#pragma once
#include <sqlite3.h>

#include "collector/profile/source.h"

bool user_sql_run(sqlite3 *db, const struct sql_request *request, struct renderer *renderer,
                  struct error *err);
