/* Samples are first summed by stack, and only the stacks that occur are read and judged. A grouped
 * profile then takes a second pass over the packed samples, which is cheaper than keeping a sum for
 * every pair of group and stack that might be needed. */
#include "collector/query/sqlite/load.h"

#include "collector/query/sqlite/selection.h"
#include "collector/query/sqlite/stack_reader.h"

enum {
    ROW_COST_IN_SAMPLES = 16 /* A row of totals takes as long to read as so many packed samples. */
};

struct load {
    struct reader *reader;
    struct builder builder;
    struct selection selection;
    struct id_array sums; /* Of struct stack_sum. */
};

static void load_deinit(struct load *load)
{
    builder_deinit(&load->builder);
    selection_deinit(&load->selection);
    id_array_deinit(&load->sums);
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
}

static double sum_by_stack(void *context, uint32_t group, struct block_group *entries)
{
    (void)group;
    struct cost whole = {0};
    for (struct cost cost; next_entry(context, entries, &cost); cost_add(&whole, cost))
        add_to_stack(context, entries->stack_id, cost);
    return (double)whole.weight;
}

static double sum_by_group(void *context, uint32_t group, struct block_group *entries)
{
    struct load *load = context;
    struct cost whole = {0};
    for (struct cost cost; next_entry(load, entries, &cost); cost_add(&whole, cost)) {
        const struct stack_sum *sum = id_array_find(&load->sums, entries->stack_id);
        builder_add_cost(&load->builder, group, sum ? sum->stack : 0, cost);
    }
    return (double)whole.weight;
}

static void read_totals(struct load *load)
{
    AUTO_ROWS rows = reader_prepare(
        load->reader, "SELECT stack_id, count, weight FROM _totals WHERE event_id = ?1");
    for (READER_BIND(rows, load->selection.event_id); reader_next(load->reader, rows);)
        add_to_stack(load, (uint64_t)sqlite3_column_int64(rows, 0),
                     (struct cost){(uint64_t)sqlite3_column_int64(rows, 1),
                                   (uint64_t)sqlite3_column_int64(rows, 2)});
}

static bool are_totals_quicker(const struct load *load)
{
    const struct filter *filter = load->builder.request->filter;
    return !filter_narrows_series(filter) && !filter_narrows_time(filter) &&
           reader_integer(load->reader, "SELECT total(sampled) > ?1 FROM _hosts",
                          (int64_t)load->sums.end * ROW_COST_IN_SAMPLES);
}

void load_profile(struct reader *reader, const struct profile_request *request,
                  struct profile *profile)
{
    SCOPED(load)
    load = {
        .reader = reader,
        .builder = {request, profile},
        .sums = id_array_make(reader_integer(reader, "SELECT max(id) FROM _stacks", 0),
                              sizeof(struct stack_sum)),
    };
    selection_init(&load.selection, reader, &load.builder);
    if (load.selection.buckets.list.count == 0)
        return;
    bool needs_stacks = builder_needs_stacks(request);
    bool is_grouped = request->group_by || request->time_steps;
    if (needs_stacks && are_totals_quicker(&load))
        read_totals(&load);
    else if (needs_stacks)
        selection_scan(&load.selection, sum_by_stack, &load);
    if (needs_stacks)
        read_stacks(reader, &load.builder, &load.sums, !is_grouped);
    if (is_grouped || !needs_stacks)
        selection_scan(&load.selection, sum_by_group, &load);
    selection_add_times(&load.selection);
}
