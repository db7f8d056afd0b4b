/* Samples are first summed by stack, and only the stacks that occur are read and judged. A grouped
 * profile then takes a second pass over the packed samples, which is cheaper than keeping a sum for
 * every pair of group and stack that might be needed. */
#include "collector/store/read/load.h"

#include "collector/store/read/selection.h"
#include "collector/store/read/stack_reader.h"

enum {
    ROW_COST_IN_SAMPLES = 16, /* A row of totals takes as long to read as so many packed samples. */
    ADDITIONS_IN_FLIGHT = 16,
};

struct load {
    struct reader *reader;
    struct builder builder;
    struct selection selection;
    struct id_array sums; /* Of struct stack_sum. */
    /* Sums lie all over memory. Each is fetched while those before it are added to. */
    struct addition {
        struct stack_sum *sum;
        struct cost cost;
    } additions[ADDITIONS_IN_FLIGHT];
    size_t addition_count;
};

static void load_deinit(struct load *load)
{
    builder_deinit(&load->builder);
    selection_deinit(&load->selection);
    id_array_deinit(&load->sums);
}

static inline bool next_entry(struct load *load, struct block_group *entries, struct cost *cost)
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

static inline void finish_addition(const struct addition *addition)
{
    if (addition->sum)
        cost_add(&addition->sum->cost, addition->cost);
}

static inline void add_to_stack(struct load *load, uint64_t stack_id, struct cost cost)
{
    struct addition *addition = &load->additions[load->addition_count++ % ADDITIONS_IN_FLIGHT];
    finish_addition(addition);
    *addition = (struct addition){id_array_touch(&load->sums, stack_id), cost};
    __builtin_prefetch(addition->sum, 1);
    if (!addition->sum)
        reader_fail_damaged(load->reader, "samples refer to a stack that is missing");
}

static double sum_by_stack(void *context, uint32_t group, struct block_group *entries)
{
    (void)group;
    struct block_group in_registers = *entries;
    struct cost whole = {0};
    for (struct cost cost; next_entry(context, &in_registers, &cost); cost_add(&whole, cost))
        add_to_stack(context, in_registers.stack_id, cost);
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
    for (size_t i = 0; i < ADDITIONS_IN_FLIGHT; i++)
        finish_addition(&load.additions[i]);
    if (needs_stacks)
        read_stacks(reader, &load.builder, &load.sums, load.addition_count, !is_grouped);
    if (is_grouped || !needs_stacks)
        selection_scan(&load.selection, sum_by_group, &load);
    selection_add_times(&load.selection);
}
