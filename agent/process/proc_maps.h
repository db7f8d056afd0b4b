/* Reads /proc/PID/maps. Safe from any thread. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/memory.h"

/* All zeroes is an empty list. The list owns the mappings' paths. */
struct proc_maps {
    ARRAY(struct record_mapping) list;
};

/* Replaces the list with a thread's executable mappings, or with all of them if with_data is set.
 * They are in order of address. The list is empty if the file cannot be read. */
void proc_maps_read(struct proc_maps *maps, uint32_t tid, bool with_data);
/* Appends a copy of a mapping. */
void proc_maps_add(struct proc_maps *maps, struct record_mapping mapping);
void proc_maps_deinit(struct proc_maps *maps);
