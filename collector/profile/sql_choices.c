#include "collector/profile/sql_choices.h"

#include "shared/options/units.h"

const struct option_spec sql_choices_options[] = {
    {"statement", "N", "run only the Nth statement"},
    {"order-by", "N", "sort the rows by the Nth column; -N sorts downwards"},
    {"all-rows", NULL, "with --server: allow more than 100,000 rows and 32 MiB"},
    {"preview"},
    {0},
};

bool sql_choices_parse(struct sql_choices *choices, const struct options *options,
                       struct error *err)
{
    choices->wants_all_rows = options_flag(options, "all-rows");
    choices->is_preview = options_flag(options, "preview");
    const char *order = options_text(options, "order-by", NULL);
    choices->is_descending = order && *order == '-';
    if (order && !units_parse_count(order + choices->is_descending, 1, UINT16_MAX,
                                    &choices->order_column, err))
        return options_blame(options, "order-by", err);
    return options_count(options, "statement", 1, UINT32_MAX, &choices->statement, err);
}
