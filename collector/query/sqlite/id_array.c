#include "collector/query/sqlite/id_array.h"

/* No store counts this far. A damaged id then reads as out of range instead of exhausting memory.
 */
#define MAX_ID (INT64_C(1) << 38)

struct id_array id_array_make(int64_t largest_id, size_t item_size)
{
    uint64_t end = (uint64_t)MIN(MAX(largest_id, 0), MAX_ID) + 1;
    return (struct id_array){NEW_ARRAY(char *, end / ID_ARRAY_PAGE_ITEMS + 1), end, item_size};
}

void id_array_deinit(struct id_array *array)
{
    for (uint64_t page = 0; page * ID_ARRAY_PAGE_ITEMS < array->end; page++)
        free(array->pages[page]);
    free(array->pages);
    *array = (struct id_array){0};
}
