#include "collector/store/read/id_array.h"

/* No store counts this far. A damaged id then reads as out of range instead of exhausting memory.
 */
#define MAX_ID (INT64_C(1) << 38)

enum {
    FIRST_SLAB_PAGES = 32,
    MOST_SLAB_PAGES = 2048,
};

struct id_array id_array_make(int64_t largest_id, size_t item_size)
{
    uint64_t end = (uint64_t)MIN(MAX(largest_id, 0), MAX_ID) + 1;
    return (struct id_array){NEW_ARRAY(char *, end / ID_ARRAY_PAGE_ITEMS + 1), end, item_size};
}

void id_array_deinit(struct id_array *array)
{
    ARRAY_EACH (slab, array->slabs)
        free(*slab);
    ARRAY_FREE(array->slabs);
    free(array->pages);
    *array = (struct id_array){0};
}

char *id_array_new_page(struct id_array *array)
{
    size_t page_bytes = ID_ARRAY_PAGE_ITEMS * array->item_size;
    if (array->used_pages == array->slab_pages) {
        size_t wanted = array->slabs.count ? MOST_SLAB_PAGES : FIRST_SLAB_PAGES;
        array->slab_pages = MIN(wanted, array->end / ID_ARRAY_PAGE_ITEMS + 1);
        array->used_pages = 0;
        ARRAY_PUSH(array->slabs, memory_zeroed(array->slab_pages, page_bytes));
    }
    return array->slabs.items[array->slabs.count - 1] + array->used_pages++ * page_bytes;
}
