/* Implements source_methods.values, inside a transaction. Failures are recorded in the db. */
#pragma once
#include "collector/profile/source.h"
#include "collector/profile/span_request.h"
#include "collector/store/sqlite/db.h"

void sqlite_list_values(struct db *db, unsigned kind, const struct filter *range,
                        struct names *values);

/* Does the work of source_methods.spans. */
void sqlite_visit_spans(struct db *db, const struct span_request *request);
