/* Finds the series, hosts and time buckets that a request selects, and scans their samples.
 * Failures are recorded in the db. */
#pragma once
#include "collector/profile/load.h"
#include "collector/store/block.h"
#include "collector/store/read/id_array.h"
#include "collector/store/sqlite/db.h"

struct selection {
    struct db *db;
    struct profile_load *load;
    int64_t event_id;
    /* The request neither filters nor groups by series, so `series` and `hosts` are left empty. */
    bool has_all_series;
    /* Holds a uint32_t for each series id: its group plus one, or 0 if it is not selected. */
    struct id_array series;
    /* Maps the id of each host that has a selected series to the group of one such series, plus
     * one. */
    struct map hosts;
    /* At most half of the hosts are selected, so looking each one up is faster than a scan. */
    bool has_few_hosts;
};

/* Fills the load's buckets. If the request groups by a field or label, it also adds the groups. */
void selection_init(struct selection *selection, struct db *db, struct profile_load *load);
void selection_deinit(struct selection *selection);

/* Is called with the entries that one selected series has in one block. Returns their weight. */
typedef double selection_visitor(void *context, uint32_t group, struct block_group *entries);
/* Visits all selected samples, and sets `weight` and `is_shared` in each of the load's buckets. */
void selection_scan(struct selection *selection, selection_visitor *visit, void *context);

/* Tells the load how long each selected host was sampled in each bucket. */
void selection_read_host_times(struct selection *selection);
