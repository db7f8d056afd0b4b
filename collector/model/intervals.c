#include "collector/model/intervals.h"

void intervals_deinit(struct intervals *set)
{
    ARRAY_FREE(set->list);
    set->is_unsorted = false;
}

void intervals_add(struct intervals *set, struct interval interval)
{
    if (interval_length(interval) == 0)
        return;
    if (set->list.count > 0) {
        struct interval *last = &set->list.items[set->list.count - 1];
        if (interval.start_ms >= last->start_ms && interval.start_ms <= last->end_ms) {
            last->end_ms = MAX(last->end_ms, interval.end_ms);
            return;
        }
        set->is_unsorted |= interval.start_ms < last->start_ms;
    }
    ARRAY_PUSH(set->list, interval);
}

static int compare_starts(const void *left, const void *right)
{
    const struct interval *a = left, *b = right;
    return COMPARE(a->start_ms, b->start_ms);
}

static void sort(struct intervals *set)
{
    if (!set->is_unsorted)
        return;
    ARRAY_SORT(set->list, compare_starts);
    size_t count = set->list.count;
    set->list.count = 0;
    set->is_unsorted = false;
    for (size_t i = 0; i < count; i++)
        intervals_add(set, set->list.items[i]);
}

/* Returns the index of the first interval that ends after the time. */
static size_t find_first(struct intervals *set, int64_t time_ms)
{
    sort(set);
    size_t low = 0, high = set->list.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (set->list.items[middle].end_ms <= time_ms)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void intervals_add_within(struct intervals *set, struct intervals *from, struct interval range)
{
    for (size_t i = find_first(from, range.start_ms);
         i < from->list.count && from->list.items[i].start_ms < range.end_ms; i++)
        intervals_add(set, interval_intersect(from->list.items[i], range));
}

void intervals_add_except(struct intervals *set, struct interval range, struct intervals *except)
{
    for (size_t i = find_first(except, range.start_ms);
         i < except->list.count && except->list.items[i].start_ms < range.end_ms; i++) {
        intervals_add(set, (struct interval){range.start_ms, except->list.items[i].start_ms});
        range.start_ms = except->list.items[i].end_ms;
    }
    intervals_add(set, range);
}

int64_t intervals_within(struct intervals *set, struct interval range)
{
    int64_t total_ms = 0;
    for (size_t i = find_first(set, range.start_ms);
         i < set->list.count && set->list.items[i].start_ms < range.end_ms; i++)
        total_ms += interval_length(interval_intersect(set->list.items[i], range));
    return total_ms;
}

int64_t intervals_shared(struct intervals *a, struct intervals *b)
{
    sort(a);
    int64_t total_ms = 0;
    ARRAY_EACH (interval, a->list)
        total_ms += intervals_within(b, *interval);
    return total_ms;
}

int64_t intervals_total(struct intervals *set)
{
    return intervals_within(set, (struct interval){INT64_MIN, INT64_MAX});
}
