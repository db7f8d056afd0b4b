/* The options that choose which parts of the results of a user's SQL are shown. */
#pragma once
#include "shared/options/options.h"

/* A zeroed struct shows every result as the database gives it. */
struct sql_choices {
    uint64_t statement;    /* If not 0, only this statement runs. The first is 1. */
    uint64_t order_column; /* If not 0, the rows are sorted by this column. The first is 1. */
    bool is_descending;
    /* These two say what happens to a result that is too large for a query over the network. */
    bool wants_all_rows; /* It is given whole. */
    bool is_preview;     /* Its first rows are given, and it is marked as cut. */
};

extern const struct option_spec sql_choices_options[];

bool sql_choices_parse(struct sql_choices *choices, const struct options *options,
                       struct error *err);
