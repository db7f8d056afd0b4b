/* The series and buckets that a request selects, found once, and the samples in them. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/profile/times.h"
#include "collector/store/read/id_array.h"
#include "collector/store/read/reader.h"
#include "collector/store/sqlite/block.h"

struct selection {
    struct reader *reader;
    struct builder *builder;
    int64_t event_id;
    bool has_all_series;    /* In one group, so that none was looked at and series is empty. */
    struct id_array series; /* Of uint32_t: a selected series' group plus one. */
    /* Those with a selected series, unless has_all_series: by id, a group of theirs plus one. */
    struct map hosts;
    bool has_few_hosts; /* Seeking each of them beats reading all. */
    struct selected_buckets buckets;
};

/* Gives the builder's profile its groups. */
void selection_init(struct selection *selection, struct reader *reader, struct builder *builder);
void selection_deinit(struct selection *selection);

/* Receives the entries of one series in one block, and returns their weight. */
typedef double selection_visitor(void *context, uint32_t group, struct block_group *entries);
void selection_scan(struct selection *selection, selection_visitor *visit, void *context);

/* Gives the profile and its groups their times. Call it last. */
void selection_add_times(struct selection *selection);
