#include "collector/inspector/elf/ranges.h"

#include "shared/base/sort.h"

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
    RADIX_SORT(ranges->list, start);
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
