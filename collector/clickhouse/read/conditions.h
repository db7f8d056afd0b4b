/* A request's filter and grouping as ClickHouse SQL, with the meaning that filter.c gives them. */
#pragma once
#include "collector/profile/profile.h"
#include "shared/base/buffer.h"

/* For a row of _samples, _coverage or _losses: it is not from a sending that was repeated. */
#define IS_NOT_VOID "attempt GLOBAL NOT IN (SELECT attempt FROM _voided)"

/* The caller frees these. They hold for the columns of _series, which _samples has too. */
char *conditions_on_series(const struct filter *filter);
char *conditions_group_name(const char *group_by);
/* For a table with `event`, `time` and `duration`. */
char *conditions_on_time(const struct filter *filter, const char *event);
