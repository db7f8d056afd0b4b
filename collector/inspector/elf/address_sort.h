/* Sorts a binary's tables, which have up to millions of entries and are often in order already. */
#pragma once
#include <stddef.h>

/* Sorts items by their uint64_t first member. Equal ones keep their order. */
void address_sort(void *items, size_t count, size_t item_size);
#define ADDRESS_SORT(array) address_sort((array).items, (array).count, sizeof(*(array).items))
