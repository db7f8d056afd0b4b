/* An array indexed by row id, of items that start as zeroes. Ids come in runs but are never reused,
 * so only the pages that are touched exist. Items never move. One thread at a time. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

enum {
    ID_ARRAY_PAGE_ITEMS = 1024
};

struct id_array {
    char **pages;
    uint64_t end; /* Ids are less than this. */
    size_t item_size;
    ARRAY(char *) slabs;           /* Pages are cut from these, so that they lie close together. */
    size_t slab_pages, used_pages; /* Of the last. */
};

struct id_array id_array_make(int64_t largest_id, size_t item_size);
void id_array_deinit(struct id_array *array);
char *id_array_new_page(struct id_array *array); /* For id_array_touch. */

/* NULL if the id is out of range or its page was never touched. */
static inline void *id_array_find(const struct id_array *array, uint64_t id)
{
    char *page = id < array->end ? array->pages[id / ID_ARRAY_PAGE_ITEMS] : NULL;
    return page ? page + id % ID_ARRAY_PAGE_ITEMS * array->item_size : NULL;
}

/* NULL if the id is out of range. */
static inline void *id_array_touch(struct id_array *array, uint64_t id)
{
    if (id >= array->end)
        return NULL;
    char **page = &array->pages[id / ID_ARRAY_PAGE_ITEMS];
    if (!*page)
        *page = id_array_new_page(array);
    return *page + id % ID_ARRAY_PAGE_ITEMS * array->item_size;
}

/* The first id from this one on whose page exists, or end. */
static inline uint64_t id_array_next(const struct id_array *array, uint64_t id)
{
    while (id < array->end && !array->pages[id / ID_ARRAY_PAGE_ITEMS])
        id += ID_ARRAY_PAGE_ITEMS - id % ID_ARRAY_PAGE_ITEMS;
    return MIN(id, array->end);
}
