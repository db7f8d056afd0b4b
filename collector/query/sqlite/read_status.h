/* Fills a status from the store. */
#pragma once
#include "collector/query/sqlite/reader.h"
#include "collector/query/status.h"

void read_status(struct reader *reader, const struct status_request *request,
                 struct status *status);
