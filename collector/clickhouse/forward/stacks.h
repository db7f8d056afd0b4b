/* Adds stacks and their locations to a parcel, under ids that derive from their content, so that
 * every collector gives an equal stack the same. */
#pragma once
#include "collector/clickhouse/forward/parcel.h"

/* Returns the stack's id in ClickHouse, and adds what ClickHouse lacks of it for that day. */
uint64_t stacks_add(struct parcel *parcel, int64_t stack_id, uint32_t day);
/* Adds the locations that were named since they were last sent. */
void stacks_add_new_names(struct parcel *parcel);
