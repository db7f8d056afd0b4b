/* Answers SQL. A result is collected whole before it is sent, so that the status tells the truth
 * and a slow client holds no database snapshot. For the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"

#define SQL_QUERIES_PATH "/api/v1/sql"

struct sql_queries *sql_queries_create(void);
/* Once the connections are closed. Kills what still runs. */
void sql_queries_destroy(struct sql_queries *all);

void sql_queries_serve(struct exchange *exchange);
