/* Puts a recording's records in time order, within a byte budget. perf writes each CPU's buffer in
 * turn, so they are in order only within such a stretch. One thread at a time. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/buffer.h"

struct sorted_record {
    uint64_t time_ns;
    uint32_t event;
    struct cursor bytes;
};

struct sorter_entry {
    uint64_t time_ns;
    uint32_t offset, size, event;
};

struct sorter {
    size_t max_bytes;
    void (*emit)(void *context, const struct sorted_record *record);
    void *context;
    uint64_t latest_ns;

    /* Private. */
    struct buffer bytes;
    ARRAY(struct sorter_entry) entries;
    uint64_t previous_round_ns;
};

void sorter_deinit(struct sorter *sorter);

/* Copies a record, of which parsed is the decoded form. A sample loses the unused part of its stack
 * copy, and what follows that. Over budget, the older half is emitted. */
void sorter_add(struct sorter *sorter, uint32_t event, struct cursor bytes,
                const struct record *parsed);
/* Emits what no later record can precede. */
void sorter_end_round(struct sorter *sorter);
void sorter_finish(struct sorter *sorter);
