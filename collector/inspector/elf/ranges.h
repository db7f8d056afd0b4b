/* Address ranges that may nest or overlap: add them, sort once, then look addresses up. All zeroes
 * is an empty set. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "shared/base/memory.h"

struct range {
    uint64_t start, end;
    uint64_t reach; /* The highest end among this range and those before it. */
    size_t value;
};

struct ranges {
    ARRAY(struct range) list;
};

void ranges_deinit(struct ranges *ranges);
void ranges_add(struct ranges *ranges, uint64_t start, uint64_t end, size_t value);
void ranges_sort(struct ranges *ranges);
/* Of the ranges that hold the address, the one that starts last; or NULL. */
const struct range *ranges_find(const struct ranges *ranges, uint64_t address);
/* Narrows a range around an address, which none of the ranges holds, to the gap between them. */
void ranges_narrow_to_gap(const struct ranges *ranges, uint64_t address, struct range *gap);
size_t ranges_bytes(const struct ranges *ranges);

/* Sorts a binary's tables, which have up to millions of entries and are often in order already. */

/* Sorts items by their uint64_t first member. Equal ones keep their order. */
void address_sort(void *items, size_t count, size_t item_size);
#define ADDRESS_SORT(array) address_sort((array).items, (array).count, sizeof(*(array).items))
