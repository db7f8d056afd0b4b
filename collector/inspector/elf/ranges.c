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

enum {
    DIGIT_BITS = 8,
    DIGIT_MASK = (1 << DIGIT_BITS) - 1,
};

struct sort_entry {
    uint64_t key;
    size_t index;
};

static uint64_t key_at(const char *items, size_t index, size_t item_size)
{
    uint64_t key;
    memcpy(&key, items + index * item_size, sizeof key);
    return key;
}

static bool is_sorted(const char *items, size_t count, size_t item_size)
{
    for (size_t i = 1; i < count; i++)
        if (key_at(items, i - 1, item_size) > key_at(items, i, item_size))
            return false;
    return true;
}

static void sort_by_digit(const struct sort_entry *from, struct sort_entry *to, size_t count,
                          unsigned shift)
{
    size_t next[DIGIT_MASK + 1] = {0};
    for (size_t i = 0; i < count; i++)
        next[from[i].key >> shift & DIGIT_MASK]++;
    for (size_t digit = 0, start = 0; digit <= DIGIT_MASK; digit++) {
        size_t digit_count = next[digit];
        next[digit] = start;
        start += digit_count;
    }
    for (size_t i = 0; i < count; i++)
        to[next[from[i].key >> shift & DIGIT_MASK]++] = from[i];
}

/* Puts the items into the order of the entries. It follows each cycle of the permutation, so it
 * needs no second copy of the items. */
static void move_items(char *items, struct sort_entry *entries, size_t count, size_t item_size)
{
    AUTO_FREE char *first_item = memory_zeroed(1, item_size);
    for (size_t first = 0; first < count; first++) {
        memcpy(first_item, items + first * item_size, item_size);
        size_t hole = first;
        while (entries[hole].index != first) {
            size_t from = entries[hole].index;
            memcpy(items + hole * item_size, items + from * item_size, item_size);
            entries[hole].index = hole;
            hole = from;
        }
        memcpy(items + hole * item_size, first_item, item_size);
        entries[hole].index = hole;
    }
}

void address_sort(void *items, size_t count, size_t item_size)
{
    if (is_sorted(items, count, item_size))
        return;
    AUTO_FREE struct sort_entry *both = NEW_ARRAY(struct sort_entry, 2 * count);
    struct sort_entry *entries = both, *spare = both + count;
    uint64_t differing = 0;
    for (size_t i = 0; i < count; i++) {
        entries[i] = (struct sort_entry){.key = key_at(items, i, item_size), .index = i};
        differing |= entries[i].key ^ entries[0].key;
    }
    for (unsigned shift = 0; shift < 64; shift += DIGIT_BITS) {
        if (!(differing >> shift & DIGIT_MASK))
            continue;
        struct sort_entry *sorted = spare;
        sort_by_digit(entries, sorted, count, shift);
        spare = entries;
        entries = sorted;
    }
    move_items(items, entries, count, item_size);
}
