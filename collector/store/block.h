/* Decodes a block, the packed form of the samples of one bucket, host and event. Reports scan
 * blocks because that avoids SQL's cost for each row. tables/sample_rows.c encodes them.
 *
 * All numbers are varints. A block is a sequence of groups, one for each series. A group holds the
 * series id, a unit, the length of its entries in bytes, and then the entries. An entry holds its
 * stack id minus the previous entry's (which starts at 0), and its count. If the unit is 0 the
 * entry also holds its weight; otherwise the weight is count * unit. */
#pragma once
#include "shared/base/cursor.h"

struct block_group {
    uint64_t series_id, unit;
    struct cursor entries;
    uint64_t stack_id, count, weight; /* The entry that block_next_entry read last. */
    bool is_thinned; /* The group's entries stand for others that thinning has deleted. */
    double variance_per_weight; /* An entry's weight times this is the variance of that weight. */
};

/* Reads the header of the block's next group of samples. Returns false at the end of the block. */
static inline bool block_next_group(struct cursor *block, struct block_group *group)
{
    group->series_id = cursor_varint(block);
    group->unit = cursor_varint(block);
    group->entries = cursor_split(block, cursor_varint(block));
    group->stack_id = 0;
    group->is_thinned = false;
    group->variance_per_weight = 0;
    return !block->failed;
}

/* Reads the next stack id, count and weight into `group`. Returns false at the end of the group. */
static inline bool block_next_entry(struct block_group *group)
{
    group->stack_id += cursor_irregular_varint(&group->entries);
    group->count = cursor_varint(&group->entries);
    group->weight = group->unit ? group->count * group->unit : cursor_varint(&group->entries);
    return !group->entries.failed;
}
