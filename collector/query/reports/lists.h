/* Lists in the cells of a table, such as the hosts that ran a binary. */
#pragma once
#include "collector/profile/names.h"
#include "collector/table/render.h"

/* Appends the first `shown` items in alphabetical order and a count of the rest, as in "web1, web2
 * and 998 more". */
void lists_append_text(struct buffer *out, const struct names *items, size_t shown);

/* Adds a cell to a column of the style COLUMN_LIST. For an aligned table it has the text above, and
 * for CSV and JSON all the items. */
void lists_add_cell(struct table *table, const struct names *items, size_t shown,
                    enum render_format format);
