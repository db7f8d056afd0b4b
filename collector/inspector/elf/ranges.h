/* A set of address ranges, which may nest or overlap. Add the ranges, sort them once, and then look
 * up addresses. A struct of all zeroes is an empty set. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

struct range {
    uint64_t start, end;
    uint64_t max_end; /* The highest end of this range and of all that are sorted before it. */
    size_t value;
};

struct ranges {
    ARRAY(struct range) list;
};

void ranges_deinit(struct ranges *ranges);
void ranges_add(struct ranges *ranges, uint64_t start, uint64_t end, size_t value);
void ranges_sort(struct ranges *ranges);
/* Of the ranges that contain the address, returns the one that starts last, or NULL. */
const struct range *ranges_find(const struct ranges *ranges, uint64_t address);
/* For an address that lies between the ranges, shrinks gap so that it overlaps none of them. */
void ranges_narrow_to_gap(const struct ranges *ranges, uint64_t address, struct range *gap);
size_t ranges_bytes(const struct ranges *ranges);
