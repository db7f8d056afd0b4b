/* Decides which series a request selects, and which of the profile's groups each belongs to.
 *
 * A series is looked up when a block first mentions it, so the cost follows the series in the
 * request's range of time and not those of all history. Its workload, with the labels, is looked up
 * only once for all its series. The filter on hosts is left to the caller. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/store/read/id_array.h"
#include "collector/store/sqlite/db.h"

enum {
    SERIES_REJECTED = 1,
    SERIES_FIRST_GROUP, /* A selected series has this plus its index in profile->groups. */
};

struct series_filter {
    struct db *db;
    struct builder *builder;
    /* Each holds a uint32_t for each id: one of the values above, or 0 if it is not known yet. */
    struct id_array series, workloads;
    bool groups_threads; /* The thread name, the pid or the state is among the keys. */
    /* The request needs no thread name, pid or state. The workloads' ids are then read ahead into
     * workload_ids, which holds a uint64_t for each series. */
    bool needs_only_workloads;
    struct id_array workload_ids;
};

void series_filter_init(struct series_filter *filter, struct db *db, struct builder *builder);
void series_filter_deinit(struct series_filter *filter); /* Accepts a zeroed struct. */
uint32_t series_filter_look_up(struct series_filter *filter, uint64_t series_id);

/* Returns SERIES_REJECTED, or SERIES_FIRST_GROUP plus the series' group. */
static inline uint32_t series_filter_get(struct series_filter *filter, uint64_t series_id)
{
    const uint32_t *known = id_array_find(&filter->series, series_id);
    return known && *known ? *known : series_filter_look_up(filter, series_id);
}
