/* A source that holds the random samples of a small fleet in memory, and can thin them.
 *
 * Every stack is main, a caller and a leaf. A few stacks are heavy and most are rare. Each host
 * runs two threads. Only the filters --host, --thread and --focus work. */
#pragma once
#include <math.h>

#include "collector/model/thinning.h"
#include "collector/profile/load.h"
#include "collector/profile/source.h"

enum {
    HOSTS = 4,
    BUCKETS = 5,
    BUCKET_S = 10,
    THREADS = 2,
    CALLERS = 8,
    LEAVES = 100,
    STACKS = CALLERS * LEAVES,
    SAMPLES_PER_STRATUM = 2000,
    PERIOD_NS = 1000000,
};

static const char *const host_names[HOSTS] = {"a", "b", "c", "d"};
static const char *const thread_names[THREADS] = {"reader", "writer"};

struct fleet {
    struct source source;
    ARRAY(struct fleet_row {
        struct thinning_row row; /* Its series is the thread. */
        size_t host, bucket;
    })
    rows;
};

struct fleet_load {
    struct profile_load common;
    const struct fleet *fleet;
    uint32_t nodes[STACKS];
};

static inline bool is_selected(const struct builder *builder, const struct fleet_row *row)
{
    const struct filter *filter = builder->request->filter;
    return filter_accepts(filter, FIELD_HOST, host_names[row->host]) &&
           filter_accepts(filter, FIELD_THREAD, thread_names[row->row.series_id]);
}

static inline void select_buckets(void *context)
{
    struct fleet_load *load = context;
    for (int64_t i = 0; i < BUCKETS; i++)
        ARRAY_PUSH(load->common.buckets,
                   (struct selected_bucket){i, i * BUCKET_S, BUCKET_S, BUCKET_S * 1000L, 1});
}

static inline void push_function(struct builder *builder, const char *prefix, size_t number)
{
    AUTO_FREE char *name = string_format("%s%zu", prefix, number);
    struct built_location location = {0};
    uint32_t function = builder_function(builder, &(struct module){CODE_ELF, "app", ""},
                                         &(struct frame){.function = name});
    builder_add_frame(builder, &location, function, false);
    if (builder_needs_lines(builder))
        builder_set_line(builder, &(struct module){CODE_ELF, "app", ""}, 0, &(struct frame){0});
    builder_push(builder, &location);
}

static inline void read_stacks(void *context)
{
    struct fleet_load *load = context;
    struct builder *builder = &load->common.builder;
    struct cost costs[STACKS] = {0};
    double variances[STACKS] = {0};
    ARRAY_EACH (each, load->fleet->rows) {
        const struct thinning_row *row = &each->row;
        if (!is_selected(builder, each))
            continue;
        cost_add(&costs[row->stack_id], (struct cost){row->count, row->weight});
        if (row->is_thinned)
            variances[row->stack_id] += builder_row_variance(builder, row->weight, row->variance);
    }
    for (size_t i = 0; i < STACKS; i++) {
        if (costs[i].count == 0)
            continue;
        builder_begin_stack(builder, 0);
        push_function(builder, "main", 0);
        push_function(builder, "caller", i % CALLERS);
        push_function(builder, "leaf", i / CALLERS);
        load->nodes[i] = builder_end_stack(builder, ENDING_COMPLETE, costs[i]);
        if (variances[i] > 0)
            builder_add_stack_variance(builder, load->nodes[i], variances[i]);
    }
}

static inline uint32_t group_of(struct builder *builder, const struct fleet_row *row)
{
    const char *key = builder->request->group_by;
    if (builder->request->time_steps)
        return profile_group_at(builder->profile, (int64_t)row->bucket * BUCKET_S);
    if (!key)
        return 0;
    bool is_host = field_by_name(key) == FIELD_HOST;
    return builder_group(builder,
                         is_host ? host_names[row->host] : thread_names[row->row.series_id]);
}

static inline void read_group_costs(void *context)
{
    struct fleet_load *load = context;
    struct builder *builder = &load->common.builder;
    ARRAY_EACH (each, load->fleet->rows) {
        const struct thinning_row *row = &each->row;
        if (!is_selected(builder, each))
            continue;
        uint32_t group = group_of(builder, each), node = load->nodes[row->stack_id];
        builder_add_cost(builder, group, node, (struct cost){row->count, row->weight});
        if (row->is_thinned)
            builder_add_variance(builder, group, node,
                                 builder_row_variance(builder, row->weight, row->variance));
    }
}

static inline void read_host_times(void *context)
{
    struct fleet_load *load = context;
    int64_t seconds = (int64_t)BUCKETS * BUCKET_S;
    for (uint32_t i = 0; i < load->common.builder.profile->groups.count; i++)
        profile_load_add_host_time(&load->common, i, 0, seconds, seconds * 1000);
}

static inline bool fleet_load(struct source *source, const struct profile_request *request,
                              struct profile *profile, struct error *err)
{
    (void)err;
    static const struct load_steps steps = {select_buckets, read_stacks, read_group_costs,
                                            read_host_times};
    struct fleet_load load = {.common.builder = {request, profile},
                              .fleet = (struct fleet *)source};
    profile_load_run(&load.common, &steps, &load);
    profile_load_deinit(&load.common);
    return true;
}

struct fleet_plan {
    unsigned short seed;   /* It alone decides the samples, whatever the factors. */
    double factors[HOSTS]; /* How much each host is thinned. */
    double old_factor;     /* If not 0, the first three buckets are thinned by this instead. */
    bool has_regression;   /* On host b, a tenth of the samples go to leaf50. */
};

static inline size_t sample_stratum(struct thinning_row *rows, unsigned short *random,
                                    bool has_regression)
{
    uint64_t counts[STACKS * THREADS] = {0};
    for (size_t i = 0; i < SAMPLES_PER_STRATUM; i++) {
        size_t stack = (size_t)pow(STACKS + 1, erand48(random)) - 1; /* Zipf's law. */
        if (has_regression && i % 10 == 0)
            stack = (size_t)50 * CALLERS + i % CALLERS;
        counts[stack * THREADS + (erand48(random) < 0.3)]++;
    }
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i] > 0)
            rows[count++] =
                (struct thinning_row){i / THREADS, i % THREADS, counts[i], counts[i] * PERIOD_NS};
    return count;
}

static inline bool fleet_has_no_spans(struct source *source, const struct span_request *request,
                                      struct error *err)
{
    (void)source, (void)request, (void)err;
    return true;
}

static inline struct fleet fleet_make(struct fleet_plan plan)
{
    static const struct source_methods methods = {.load = fleet_load, .spans = fleet_has_no_spans};
    static struct thinning_row rows[STACKS * THREADS];
    struct fleet fleet = {{&methods}};
    unsigned short random[3] = {1, plan.seed, (unsigned short)(plan.seed * 7919)};
    for (size_t stratum = 0; stratum < (size_t)HOSTS * BUCKETS; stratum++) {
        size_t host = stratum % HOSTS, bucket = stratum / HOSTS;
        size_t count = sample_stratum(rows, random, plan.has_regression && host == 1);
        double factor = plan.old_factor > 0 && bucket < 3 ? plan.old_factor : plan.factors[host];
        count = thinning_run(rows, count, factor, plan.seed * 1000UL + stratum);
        for (size_t i = 0; i < count; i++)
            ARRAY_PUSH(fleet.rows, (struct fleet_row){rows[i], host, bucket});
    }
    return fleet;
}

static inline void fleet_deinit(struct fleet *fleet)
{
    ARRAY_FREE(fleet->rows);
}
