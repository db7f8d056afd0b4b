/* A sparse array that is indexed by SQLite row id, and whose items are initially zeroed.
 *
 * It is faster than a hash table, because the ids that a report needs lie close together. A plain
 * array would not do: ids are never reused, so in an old store most low ids have been deleted. The
 * array is therefore split into pages, which are allocated when they are first touched. Items never
 * move. Use it from one thread at a time. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

/* No real store reaches this id. The limit keeps a damaged id from exhausting memory. */
#define ID_ARRAY_MAX_ID (INT64_C(1) << 38)

enum {
    ID_ARRAY_PAGE_ITEMS = 1024,
    ID_ARRAY_FIRST_SLAB_PAGES = 32,
    ID_ARRAY_SLAB_PAGES = 2048,
};

struct id_array {
    char **pages;
    uint64_t end; /* Every valid id is less than this. */
    size_t item_size;
    /* Pages are cut from these larger allocations, so that they lie close together in memory. */
    ARRAY(char *) slabs;
    size_t slab_pages, used_pages; /* The size of the last slab, and how much of it is in use. */
};

static inline struct id_array id_array_make(int64_t largest_id, size_t item_size)
{
    uint64_t end = (uint64_t)MIN(MAX(largest_id, 0), ID_ARRAY_MAX_ID) + 1;
    return (struct id_array){NEW_ARRAY(char *, end / ID_ARRAY_PAGE_ITEMS + 1), end, item_size};
}

static inline void id_array_deinit(struct id_array *array)
{
    ARRAY_EACH (slab, array->slabs)
        free(*slab);
    ARRAY_FREE(array->slabs);
    free(array->pages);
    *array = (struct id_array){0};
}

/* Only id_array_touch calls this. It is marked cold to keep it out of the loops over samples. */
__attribute__((cold)) static inline char *id_array_new_page(struct id_array *array)
{
    size_t page_bytes = ID_ARRAY_PAGE_ITEMS * array->item_size;
    if (array->used_pages == array->slab_pages) {
        size_t wanted = array->slabs.count ? ID_ARRAY_SLAB_PAGES : ID_ARRAY_FIRST_SLAB_PAGES;
        array->slab_pages = MIN(wanted, array->end / ID_ARRAY_PAGE_ITEMS + 1);
        array->used_pages = 0;
        ARRAY_PUSH(array->slabs, memory_zeroed(array->slab_pages, page_bytes));
    }
    return array->slabs.items[array->slabs.count - 1] + array->used_pages++ * page_bytes;
}

/* Returns the item, or NULL if the id is out of range or its page has not been allocated. */
static inline void *id_array_find(const struct id_array *array, uint64_t id)
{
    char *page = id < array->end ? array->pages[id / ID_ARRAY_PAGE_ITEMS] : NULL;
    return page ? page + id % ID_ARRAY_PAGE_ITEMS * array->item_size : NULL;
}

/* Returns the item, allocating its page if needed. Returns NULL if the id is out of range. */
static inline void *id_array_touch(struct id_array *array, uint64_t id)
{
    if (id >= array->end)
        return NULL;
    char **page = &array->pages[id / ID_ARRAY_PAGE_ITEMS];
    if (!*page)
        *page = id_array_new_page(array);
    return *page + id % ID_ARRAY_PAGE_ITEMS * array->item_size;
}

/* Returns the lowest id >= `id` whose page is allocated, or array->end if there is none. */
static inline uint64_t id_array_next(const struct id_array *array, uint64_t id)
{
    while (id < array->end && !array->pages[id / ID_ARRAY_PAGE_ITEMS])
        id += ID_ARRAY_PAGE_ITEMS - id % ID_ARRAY_PAGE_ITEMS;
    return MIN(id, array->end);
}
