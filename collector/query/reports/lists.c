#include "collector/query/reports/lists.h"

#include <jansson.h>

#include "shared/base/text.h"

/* Puts web2 before web10. */
static int compare_items(const void *left, const void *right)
{
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

/* Returns an array that the caller frees. */
static const char **sort_items(const struct names *items)
{
    const char **sorted = NEW_ARRAY(const char *, items->list.count + 1);
    for (uint32_t i = 0; i < items->list.count; i++)
        sorted[i] = names_text(items, i);
    qsort(sorted, items->list.count, sizeof *sorted, compare_items);
    return sorted;
}

void lists_append_text(struct buffer *out, const struct names *items, size_t shown)
{
    AUTO_FREE const char **sorted = sort_items(items);
    for (size_t i = 0; i < MIN(shown, items->list.count); i++)
        buffer_printf(out, "%s%s", i ? ", " : "", sorted[i]);
    if (items->list.count > shown)
        buffer_printf(out, " and %zu more", items->list.count - shown);
}

void lists_add_cell(struct table *table, const struct names *items, size_t shown,
                    enum render_format format)
{
    if (format == RENDER_TABLE) {
        SCOPED_BUFFER text = {0};
        lists_append_text(&text, items, shown);
        table_add_text_or_null(table, buffer_string(&text));
        return;
    }
    AUTO_FREE const char **sorted = sort_items(items);
    json_auto_t *array = json_array();
    for (size_t i = 0; i < items->list.count; i++) {
        AUTO_FREE char *valid = text_copy_utf8(sorted[i], strlen(sorted[i]));
        json_array_append_new(array, json_string(valid));
    }
    AUTO_FREE char *text = json_dumps(array, 0);
    table_add_text(table, text ?: "[]");
}
