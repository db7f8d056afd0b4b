/* The packed form of sample rows, which reports scan without SQL's cost for each row.
 *
 * A block is a sequence of groups of varints. A group is: series id, unit, the byte length of its
 * entries. An entry is: its stack id minus the previous entry's (at first 0), count and, if unit is
 * 0, weight. Otherwise the weight is count * unit. */
#pragma once
#include "shared/base/cursor.h"

struct block_group {
    uint64_t series_id, unit;
    struct cursor entries;
    uint64_t stack_id, count, weight; /* The current entry. */
};

static inline bool block_next_group(struct cursor *block, struct block_group *group)
{
    group->series_id = cursor_varint(block);
    group->unit = cursor_varint(block);
    group->entries = cursor_split(block, cursor_varint(block));
    group->stack_id = 0;
    return !block->failed;
}

static inline bool block_next_entry(struct block_group *group)
{
    group->stack_id += cursor_irregular_varint(&group->entries);
    group->count = cursor_varint(&group->entries);
    group->weight = group->unit ? group->count * group->unit : cursor_varint(&group->entries);
    return !group->entries.failed;
}
