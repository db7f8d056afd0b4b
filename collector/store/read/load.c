/* The steps of collector/profile/load.h for SQLite.
 *
 * SQL costs too much for each row, so reports do not read the table _samples. They decode the same
 * samples from packed blocks (../block.h) and add them up in an array indexed by stack id. When
 * a request selects everything, the ready-made sums in _totals can replace that scan. */
#include "collector/store/read/load.h"

#include "collector/store/read/selection.h"
#include "collector/store/read/stack_reader.h"

enum {
    /* Reading one row of _totals takes about as long as decoding this many packed samples. */
    ROW_COST_IN_SAMPLES = 16,
    PREFETCH_DISTANCE = 16,
};

struct load {
    struct profile_load common;
    struct db *db;
    struct selection selection;
    struct id_array sums; /* Holds a struct stack_sum for each stack id. */
    /* The sums are scattered over memory, so most additions would miss the CPU's cache. Each sum is
     * therefore prefetched, and its addition waits in this ring until its slot is needed again. */
    struct addition {
        struct stack_sum *sum;
        struct cost cost;
    } additions[PREFETCH_DISTANCE];
    size_t addition_count;
};

static void load_deinit(struct load *load)
{
    profile_load_deinit(&load->common);
    selection_deinit(&load->selection);
    id_array_deinit(&load->sums);
}

static inline bool next_entry(struct load *load, struct block_group *entries, struct cost *cost)
{
    if (entries->entries.left == 0)
        return false;
    if (!block_next_entry(entries)) {
        db_fail_damaged(load->db, "a block of samples is cut short");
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
    struct addition *addition = &load->additions[load->addition_count++ % PREFETCH_DISTANCE];
    finish_addition(addition);
    *addition = (struct addition){id_array_touch(&load->sums, stack_id), cost};
    __builtin_prefetch(addition->sum, 1);
    if (!addition->sum)
        db_fail_damaged(load->db, "samples refer to a stack that is missing");
}

static double sum_by_stack(void *context, uint32_t group, struct block_group *entries)
{
    (void)group;
    struct block_group copy = *entries; /* The compiler can keep a local copy in registers. */
    struct cost whole = {0}, cost;
    while (next_entry(context, &copy, &cost)) {
        add_to_stack(context, copy.stack_id, cost);
        cost_add(&whole, cost);
    }
    return (double)whole.weight;
}

static double sum_by_group(void *context, uint32_t group, struct block_group *entries)
{
    struct load *load = context;
    struct cost whole = {0}, cost;
    while (next_entry(load, entries, &cost)) {
        const struct stack_sum *sum = id_array_find(&load->sums, entries->stack_id);
        builder_add_cost(&load->common.builder, group, sum ? sum->stack : 0, cost);
        cost_add(&whole, cost);
    }
    return (double)whole.weight;
}

static void read_totals(struct load *load)
{
    sqlite3_stmt *row =
        DB_QUERY(load->db, "SELECT stack_id, count, weight FROM _totals WHERE event_id = ?",
                 DB_INT(load->selection.event_id));
    while (db_step(load->db, row))
        add_to_stack(load, (uint64_t)sqlite3_column_int64(row, 0),
                     (struct cost){(uint64_t)sqlite3_column_int64(row, 1),
                                   (uint64_t)sqlite3_column_int64(row, 2)});
}

/* Returns whether _totals has the sums that the request needs, and is faster than a scan. */
static bool should_use_totals(const struct load *load)
{
    const struct filter *filter = load->common.builder.request->filter;
    return !filter_narrows_series(filter) && !filter_narrows_time(filter) &&
           DB_RUN(load->db, "SELECT total(sampled) > ? FROM _hosts",
                  DB_INT(load->sums.end * ROW_COST_IN_SAMPLES));
}

static void select_buckets(void *context)
{
    struct load *load = context;
    selection_init(&load->selection, load->db, &load->common);
}

static void read_stacks(void *context)
{
    struct load *load = context;
    int64_t last_stack_id = DB_RUN(load->db, "SELECT max(id) FROM _stacks");
    load->sums = id_array_make(last_stack_id, sizeof(struct stack_sum));
    if (should_use_totals(load))
        read_totals(load);
    else
        selection_scan(&load->selection, sum_by_stack, load);
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++)
        finish_addition(&load->additions[i]);
    stack_reader_run(load->db, &load->common.builder, &load->sums, load->addition_count);
}

static void read_group_costs(void *context)
{
    struct load *load = context;
    selection_scan(&load->selection, sum_by_group, load);
}

static void read_host_times(void *context)
{
    struct load *load = context;
    selection_read_host_times(&load->selection);
}

void sqlite_load_profile(struct db *db, const struct profile_request *request,
                         struct profile *profile)
{
    static const struct load_steps steps = {select_buckets, read_stacks, read_group_costs,
                                            read_host_times};
    SCOPED(load) load = {.common.builder = {request, profile}, .db = db};
    profile_load_run(&load.common, &steps, &load);
}
