/* The series and buckets that a filter selects, found once, and the samples in them. */
#pragma once
#include "collector/query/profile.h"
#include "collector/query/sqlite/id_array.h"
#include "collector/query/sqlite/reader.h"
#include "collector/store/block.h"

struct selection {
    struct reader *reader;
    bool has_all_series;    /* In one group, so that none was looked at and series is empty. */
    struct id_array series; /* Of uint32_t: a selected series' group plus one. */
    struct map hosts;       /* The ids of those with a selected series, unless has_all_series. */
    bool has_few_hosts;     /* Seeking each of them beats reading all. */
    ARRAY(struct selected_bucket { int64_t id, time, duration; }) buckets; /* In order of time. */
};

/* Adds the names of the groups that it meets. */
void selection_init(struct selection *selection, struct reader *reader,
                    const struct profile_request *request, struct names *groups);
void selection_deinit(struct selection *selection);

/* Receives the entries of one series in one block. */
typedef void selection_visitor(void *context, uint32_t group, struct block_group *entries);
void selection_scan(struct selection *selection, int64_t event_id, selection_visitor *visit,
                    void *context);

/* The time in which an agent watched any selected host for the event. */
double selection_seconds(struct selection *selection, int64_t event_id);
