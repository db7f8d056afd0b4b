/* Finds out why a filter selected nothing. */
#pragma once
#include "collector/query/profile.h"
#include "collector/query/sqlite/reader.h"

/* One sentence for people. The caller frees it. */
char *explain_empty(struct reader *reader, const struct filter *filter,
                    const struct profile *profile);
