#include "agent/runtimes/kernel_functions.h"

#include "shared/base/clock.h"

enum {
    MAX_FUNCTIONS = 1 << 15,
    /* /proc/kallsyms gives no sizes, so a function ends at the next one or after this length. */
    LISTED_REACH_BYTES = 32 << 10,
    /* The interval between reads of /proc/kallsyms doubles within these limits, because a read
     * takes a tenth of a second and some addresses never appear in that file. */
    FIRST_INTERVAL_MS = 1000,
    LONGEST_INTERVAL_MS = 10 * 60 * 1000,
};

static struct code_function function_of(const struct record_symbol *symbol)
{
    return (struct code_function){symbol->start, symbol->start + symbol->size,
                                  .name = code_name_create(symbol->name, strlen(symbol->name))};
}

void kernel_functions_note(struct kernel_functions *functions, const struct record_symbol *symbol)
{
    /* An unloaded function is kept until replaced, since its samples may still be in the rings. */
    if (symbol->is_unloaded)
        return;
    struct code_function function = function_of(symbol);
    code_index_add(&functions->index, &function, MAX_FUNCTIONS);
}

static void collect(void *context, const struct record_symbol *symbol)
{
    struct code_functions *listed = context;
    ARRAY_PUSH(listed->list, function_of(symbol));
}

const struct code_function *kernel_functions_find(struct kernel_functions *functions,
                                                  struct system *system, uint64_t runtime_addr)
{
    const struct code_function *found = code_index_find(&functions->index, runtime_addr);
    if (found || !system->list_kernel_functions ||
        clock_monotonic_ms() < functions->next_listing_ms)
        return found;

    /* Every generated function in /proc/kallsyms is added. One that a perf record has already
     * described keeps its exact size. */
    struct code_functions listed = {0};
    system->list_kernel_functions(collect, &listed);
    ARRAY_SORT(listed.list, sorted_compare);
    for (size_t i = 0; i < listed.list.count; i++) {
        struct code_function *function = &listed.list.items[i];
        uint64_t next = i + 1 < listed.list.count ? function[1].start : UINT64_MAX;
        const struct code_function *known = code_index_find(&functions->index, function->start);
        if (known && known->start == function->start && known->name->hash == function->name->hash)
            function->end = MIN(known->end, next);
        else
            function->end = function->start + MIN(next - function->start, LISTED_REACH_BYTES);
    }
    ARRAY_EACH (function, listed.list)
        code_index_add(&functions->index, function, MAX_FUNCTIONS);
    ARRAY_FREE(listed.list);
    functions->listing_interval_ms =
        MIN(MAX(2 * functions->listing_interval_ms, FIRST_INTERVAL_MS), LONGEST_INTERVAL_MS);
    functions->next_listing_ms = clock_monotonic_ms() + functions->listing_interval_ms;
    return code_index_find(&functions->index, runtime_addr);
}
