/* Sorts a recording's records by time, within a byte budget. perf writes out the ring of each CPU
 * in turn, so only the records from one ring are in order. A sorter is not thread-safe. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/buffer.h"

struct sorted_record {
    uint64_t time_ns;
    uint32_t event;
    struct cursor bytes;
    struct origin origin; /* That of the parsed sample. */
};

struct sorter_entry {
    uint64_t time_ns;
    struct origin origin;
    uint32_t offset, size, event;
};

struct sorter {
    size_t max_bytes;
    void (*emit)(void *context, const struct sorted_record *record);
    void *context;
    uint64_t latest_ns; /* The latest time of any record added so far. */

    /* Private. */
    struct buffer bytes;
    ARRAY(struct sorter_entry) entries;
    uint64_t previous_round_ns;
};

void sorter_deinit(struct sorter *sorter);

/* Adds a copy of a record. parsed is the decoded form of bytes. The copy of a sample omits the
 * unused part of its stack copy and any fields after it. If the sorter is then over its budget, it
 * emits the older half of its records. */
void sorter_add(struct sorter *sorter, uint32_t event, struct cursor bytes,
                const struct record *parsed);
/* Handles a FINISHED_ROUND record, by emitting the records that no later record can precede. */
void sorter_end_round(struct sorter *sorter);
/* Emits all the remaining records. */
void sorter_finish(struct sorter *sorter);
