/* Fills a status from the store. */
#pragma once
#include "collector/profile/status.h"
#include "collector/store/read/reader.h"

void read_status(struct reader *reader, const struct status_request *request,
                 struct status *status);
