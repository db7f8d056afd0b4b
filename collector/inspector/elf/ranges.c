#include "collector/inspector/elf/ranges.h"

void ranges_deinit(struct ranges *ranges)
{
    ARRAY_FREE(ranges->list);
}

void ranges_add(struct ranges *ranges, uint64_t start, uint64_t end, size_t value)
{
    if (start < end)
        ARRAY_PUSH(ranges->list, (struct range){.start = start, .end = end, .value = value});
}

void ranges_sort(struct ranges *ranges)
{
    ADDRESS_SORT(ranges->list);
    uint64_t max_end = 0;
    ARRAY_EACH (range, ranges->list) {
        max_end = MAX(max_end, range->end);
        range->max_end = max_end;
    }
}

const struct range *ranges_find(const struct ranges *ranges, uint64_t address)
{
    for (size_t i = ARRAY_COUNT_THROUGH(ranges->list, address); i > 0; i--) {
        const struct range *range = &ranges->list.items[i - 1];
        if (address < range->end)
            return range;
        if (address >= range->max_end)
            break;
    }
    return NULL;
}

void ranges_narrow_to_gap(const struct ranges *ranges, uint64_t address, struct range *gap)
{
    size_t before = ARRAY_COUNT_THROUGH(ranges->list, address);
    if (before > 0)
        gap->start = MAX(gap->start, ranges->list.items[before - 1].max_end);
    if (before < ranges->list.count)
        gap->end = MIN(gap->end, ranges->list.items[before].start);
}

size_t ranges_bytes(const struct ranges *ranges)
{
    return ranges->list.capacity * sizeof(struct range);
}

/* address_sort is a radix sort of keys and indexes, after which each item is moved once. qsort is
 * not used because it is slower and need not be stable: on the 35,000 functions of libLLVM 14 it
 * takes 4.9 ms instead of 1.9 ms. Tables that are already sorted, as many are, cost one pass. */

struct sort_entry {
    uint64_t key;
    size_t index;
};

static uint64_t key_at(const char *items, size_t index, size_t item_size)
{
    return *(const uint64_t *)(items + index * item_size);
}

static void sort_by_digit(const struct sort_entry *from, struct sort_entry *to, size_t count,
                          unsigned shift)
{
    size_t next[UINT8_MAX + 2] = {0}; /* Where the next entry with each digit goes. */
    for (size_t i = 0; i < count; i++)
        next[(uint8_t)(from[i].key >> shift) + 1]++;
    for (size_t digit = 1; digit <= UINT8_MAX; digit++)
        next[digit] += next[digit - 1];
    for (size_t i = 0; i < count; i++)
        to[next[(uint8_t)(from[i].key >> shift)]++] = from[i];
}

void address_sort(void *items, size_t count, size_t item_size)
{
    size_t in_order = 1;
    while (in_order < count &&
           key_at(items, in_order - 1, item_size) <= key_at(items, in_order, item_size))
        in_order++;
    if (in_order >= count)
        return;
    AUTO_FREE struct sort_entry *both = NEW_ARRAY(struct sort_entry, 2 * count);
    struct sort_entry *entries = both, *spare = both + count;
    uint64_t differing = 0;
    for (size_t i = 0; i < count; i++) {
        entries[i] = (struct sort_entry){.key = key_at(items, i, item_size), .index = i};
        differing |= entries[i].key ^ entries[0].key;
    }
    for (unsigned shift = 0; shift < 64; shift += 8) {
        if ((uint8_t)(differing >> shift) == 0)
            continue;
        struct sort_entry *sorted = spare;
        sort_by_digit(entries, sorted, count, shift);
        spare = entries;
        entries = sorted;
    }
    AUTO_FREE char *unsorted = memory_copy(items, count * item_size);
    for (size_t i = 0; i < count; i++)
        memcpy((char *)items + i * item_size, unsorted + entries[i].index * item_size, item_size);
}
