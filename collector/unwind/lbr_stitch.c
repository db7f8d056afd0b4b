/* The hardware's call stack is a ring of slots: hw_index is the newest call's, and the call i steps
 * older is in slot hw_index - i. A deeper call overwrites the oldest. If the previous sample had
 * our oldest call in the same slot, its older calls are probably still our callers. */
#include "collector/unwind/lbr_stitch.h"

enum {
    MAX_CALLS = 1024
};

/* The index in memory of the first call to append, or 0 if there is none. */
static size_t find_continuation(const struct lbr_memory *memory,
                                const struct decoded_sample *sample, unsigned depth,
                                const struct lbr_call *oldest)
{
    if (sample->branch_count != depth || sample->branch_hw_index < 0 || memory->hw_index < 0)
        return 0;
    unsigned slot = ((unsigned)sample->branch_hw_index + 1) % depth;
    size_t index = ((unsigned)memory->hw_index % depth + depth - slot) % depth;
    if (index >= memory->recorded_count || index + 1 >= memory->calls.count)
        return 0;
    const struct lbr_call *call = &memory->calls.items[index];
    return location_equal(call->from, oldest->from) && call->check == oldest->check ? index + 1 : 0;
}

bool lbr_stitch(struct history *history, struct thread_history *thread,
                const struct decoded_sample *sample, unsigned hardware_depth,
                struct location_list *stack)
{
    struct lbr_memory *memory = &thread->lbr;
    size_t count = sample->branch_count, first = stack->locations.count - count;
    struct lbr_call calls[WIRE_MAX_BRANCHES];
    for (size_t i = 0; i < count; i++)
        calls[i] = (struct lbr_call){history_place(history, stack->locations.items[first + i]),
                                     sample->branches[i].check};

    size_t from = count ? find_continuation(memory, sample, hardware_depth, &calls[count - 1]) : 0;
    size_t added = from ? MIN(memory->calls.count - from, MAX_CALLS - count) : 0;
    ARRAY_RESERVE(memory->calls, count + added + 1);
    memmove(memory->calls.items + count, memory->calls.items + from, added * sizeof *calls);
    memcpy(memory->calls.items, calls, count * sizeof *calls);
    memory->calls.count = count + added;
    memory->recorded_count = (uint32_t)count;
    memory->hw_index = sample->branch_hw_index;
    history_account(history, thread);

    for (size_t i = count; i < count + added; i++)
        ARRAY_PUSH(stack->locations, history_location(history, memory->calls.items[i].from));
    return added > 0;
}
