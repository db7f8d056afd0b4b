/* Sorts arrays of structs by an integer member. Any thread may call it. */
#pragma once
#include <stddef.h>

/* Sorts items by the uint64_t at key_offset in each. Equal items keep their order, so to sort by
 * several members, sort by the least significant one first. */
void radix_sort(void *items, size_t count, size_t item_size, size_t key_offset);

#define RADIX_SORT(array, member)                                    \
    radix_sort((array).items, (array).count, sizeof(*(array).items), \
               offsetof(__typeof__(*(array).items), member))
