/* A set of row ids, as a map from id / 64 to one bit for each of 64 ids. Ids that lie close
 * together take less than a byte each. A zeroed map is an empty set. */
#pragma once
#include "shared/base/map.h"

static inline void id_set_add(struct map *set, uint64_t id)
{
    *map_slot(set, MAP_KEY(id / 64, 0)) |= UINT64_C(1) << id % 64;
}

static inline bool id_set_has(const struct map *set, uint64_t id)
{
    return map_get(set, MAP_KEY(id / 64, 0)) >> id % 64 & 1;
}
