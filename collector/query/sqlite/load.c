/* Samples are first summed by stack, and only the stacks that occur are read and judged by focus
 * and ignore. A grouped profile then takes a second pass over the packed samples, which is cheaper
 * than keeping a sum for every pair of group and stack that might be needed. */
#include "collector/query/sqlite/load.h"

#include "collector/query/sqlite/explain.h"
#include "collector/query/sqlite/selection.h"
#include "collector/query/sqlite/stack_reader.h"

#define DEFAULT_EVENT "cpu-clock"

struct stack_sum {
    struct cost cost;
    uint32_t stack;        /* In the profile, plus one; 0 if it is not there. */
    uint32_t first_sample; /* Likewise. */
};

struct load {
    struct reader *reader;
    const struct profile_request *request;
    struct profile *profile;
    struct selection selection;
    int64_t event_id;
    bool needs_stacks;
    struct id_array sums;     /* Of struct stack_sum. */
    struct map other_samples; /* Group and stack to a sample that is not the stack's first. */
    struct cost *group_sums;
};

static void load_deinit(struct load *load)
{
    selection_deinit(&load->selection);
    id_array_deinit(&load->sums);
    map_deinit(&load->other_samples);
    free(load->group_sums);
}

static bool next_entry(struct load *load, struct block_group *entries, struct cost *cost)
{
    if (entries->entries.left == 0)
        return false;
    if (!block_next_entry(entries)) {
        reader_fail_damaged(load->reader, "a block of samples is cut short");
        return false;
    }
    *cost = (struct cost){entries->count, entries->weight};
    return true;
}

static void add_to_stack(struct load *load, uint64_t stack_id, struct cost cost)
{
    struct stack_sum *sum = id_array_touch(&load->sums, stack_id);
    if (sum)
        cost_add(&sum->cost, cost);
    else
        reader_fail_damaged(load->reader, "samples refer to a stack that is missing");
    cost_add(&load->profile->total, cost);
}

static void sum_by_stack(void *context, uint32_t group, struct block_group *entries)
{
    (void)group;
    for (struct cost cost; next_entry(context, entries, &cost);)
        add_to_stack(context, entries->stack_id, cost);
}

static void sum_by_group(void *context, uint32_t group, struct block_group *entries)
{
    struct load *load = context;
    for (struct cost cost; next_entry(load, entries, &cost);) {
        const struct stack_sum *sum = id_array_find(&load->sums, entries->stack_id);
        if (!load->needs_stacks)
            cost_add(&load->profile->total, cost);
        if (!load->needs_stacks || (sum && sum->stack))
            cost_add(&load->group_sums[group], cost);
    }
}

static uint32_t add_sample(struct profile *profile, uint32_t stack, uint32_t group)
{
    ARRAY_PUSH(profile->samples, (struct profile_sample){stack, group});
    return (uint32_t)profile->samples.count;
}

static void sum_by_group_and_stack(void *context, uint32_t group, struct block_group *entries)
{
    struct load *load = context;
    struct profile *profile = load->profile;
    for (struct cost cost; next_entry(load, entries, &cost);) {
        struct stack_sum *sum = id_array_find(&load->sums, entries->stack_id);
        if (!sum || !sum->stack)
            continue;
        if (!sum->first_sample)
            sum->first_sample = add_sample(profile, sum->stack - 1, group);
        uint64_t sample = sum->first_sample;
        if (profile->samples.items[sample - 1].group != group) {
            uint64_t *other = map_slot(&load->other_samples, MAP_KEY(group, sum->stack));
            sample = *other = *other ? *other : add_sample(profile, sum->stack - 1, group);
        }
        cost_add(&profile->samples.items[sample - 1].cost, cost);
    }
}

static void read_totals(struct load *load)
{
    AUTO_ROWS rows = reader_prepare(
        load->reader, "SELECT stack_id, count, weight FROM _totals WHERE event_id = ?1");
    for (READER_BIND(rows, load->event_id); reader_next(load->reader, rows);)
        add_to_stack(load, (uint64_t)sqlite3_column_int64(rows, 0),
                     (struct cost){(uint64_t)sqlite3_column_int64(rows, 1),
                                   (uint64_t)sqlite3_column_int64(rows, 2)});
}

static void read_stacks(struct load *load)
{
    struct profile *profile = load->profile;
    const struct filter *filter = load->request->filter;
    if (filter_narrows_series(filter) || filter_narrows_time(filter))
        selection_scan(&load->selection, load->event_id, sum_by_stack, load);
    else
        read_totals(load);

    OWNED(stack_reader) stacks = stack_reader_create(load->reader, load->request, profile);
    for (uint64_t id = 0; (id = id_array_next(&load->sums, id)) < load->sums.end; id++) {
        struct stack_sum *sum = id_array_find(&load->sums, id);
        if (!sum || sum->cost.count == 0 || !stack_reader_add(stacks, (int64_t)id))
            continue;
        sum->stack = (uint32_t)profile->stacks.count;
        if (!load->request->group_by)
            ARRAY_PUSH(profile->samples, (struct profile_sample){sum->stack - 1, 0, sum->cost});
    }
}

static void read_group_sums(struct load *load)
{
    struct profile *profile = load->profile;
    free(load->group_sums);
    load->group_sums = NEW_ARRAY(struct cost, profile->groups.list.count);
    selection_scan(&load->selection, load->event_id, sum_by_group, load);
    for (uint32_t group = 0; group < profile->groups.list.count; group++)
        if (load->group_sums[group].count > 0)
            ARRAY_PUSH(profile->samples,
                       (struct profile_sample){0, group, load->group_sums[group]});
}

/* Leaves the profile without samples if none of the event are selected. */
static void load_event(struct load *load, const char *name)
{
    string_replace(&load->profile->event, name);
    AUTO_ROWS rows = reader_prepare(load->reader, "SELECT id FROM _events WHERE name = ?1");
    if (rows)
        sqlite3_bind_text(rows, 1, load->profile->event, -1, SQLITE_STATIC);
    if (!reader_next(load->reader, rows))
        return;
    load->event_id = sqlite3_column_int64(rows, 0);
    if (load->needs_stacks)
        read_stacks(load);
    if (load->request->without_stacks)
        read_group_sums(load);
    else if (load->request->group_by)
        selection_scan(&load->selection, load->event_id, sum_by_group_and_stack, load);
}

static void count_samples(void *context, uint32_t group, struct block_group *entries)
{
    (void)group;
    while (block_next_entry(entries))
        *(uint64_t *)context += entries->count;
}

/* The event with the most selected samples, or NULL. The caller frees it. */
static char *find_busiest_event(struct load *load)
{
    char *busiest = NULL;
    uint64_t most = 0;
    AUTO_ROWS rows = reader_prepare(load->reader, "SELECT id, name FROM _events ORDER BY name");
    while (reader_next(load->reader, rows)) {
        uint64_t count = 0;
        selection_scan(&load->selection, sqlite3_column_int64(rows, 0), count_samples, &count);
        if (count > most)
            string_replace(&busiest, reader_text(rows, 1));
        most = MAX(most, count);
    }
    return busiest;
}

void load_profile(struct reader *reader, const struct profile_request *request,
                  struct profile *profile)
{
    const struct filter *filter = request->filter;
    SCOPED(load)
    load = {
        .reader = reader,
        .request = request,
        .profile = profile,
        .needs_stacks = !request->without_stacks || filter_narrows_stacks(filter),
        .sums = id_array_make(reader_integer(reader, "SELECT max(id) FROM _stacks", 0),
                              sizeof(struct stack_sum)),
    };
    selection_init(&load.selection, reader, request, &profile->groups);
    load_event(&load, filter->event ? filter->event : DEFAULT_EVENT);
    if (!filter->event && profile->total.count == 0) {
        AUTO_FREE char *busiest = find_busiest_event(&load);
        if (busiest)
            load_event(&load, busiest);
    }
    if (profile->samples.count > 0)
        profile->seconds = selection_seconds(&load.selection, load.event_id);
    else
        profile->why_empty = explain_empty(reader, filter, profile);
}
