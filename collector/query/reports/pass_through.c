#include "collector/query/reports/pass_through.h"

#define NEARLY_ALL 0.98

/* These start a program or a thread in C, C++, Rust, Go and the kernel. */
static const char *const startup_functions[] = {
    "_start",
    "__libc_start_main",
    "__libc_start_main_impl",
    "__libc_start_call_main",
    "main",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    "start_thread",
    "thread_start",
    "execute_native_thread_routine",
    "std::rt::lang_start_internal",
    "runtime.goexit",
    "runtime.main",
    "main.main",
    "ret_from_fork",
    "ret_from_fork_asm",
    "kthread",
};

static bool is_startup(const struct ranked_row *row)
{
    for (size_t i = 0; i < COUNT_OF(startup_functions); i++)
        if (strcmp(row->name, startup_functions[i]) == 0)
            return row->language == LANGUAGE_NONE;
    return false;
}

static bool is_nearly_all(uint64_t part, uint64_t whole)
{
    return (double)part >= NEARLY_ALL * (double)whole;
}

bool pass_through_is_negligible(uint64_t part, uint64_t whole)
{
    return is_nearly_all(whole - part, whole);
}

bool passes_cost_on(const struct ranked_row *caller, bool is_unnamed, struct main_callee callee)
{
    uint64_t total = caller->total.weight;
    if (total == 0 || !pass_through_is_negligible(caller->self.weight, total))
        return false;
    if (is_startup(caller))
        return true;
    if (!is_nearly_all(callee.weight, total))
        return false;
    if (is_startup(callee.row))
        return true;
    bool says_more_than_callee =
        !is_unnamed && (callee.is_unnamed || strcmp(caller->place, callee.row->place) != 0);
    return is_nearly_all(total, callee.row->total.weight) && !says_more_than_callee;
}

/* A call on the way from the root to the node that is being visited. */
struct open_call {
    uint32_t node, function;
    uint32_t outer_depth; /* That of the function's previous call on the way, or 0. */
};

uint64_t *pass_through_weigh_calls(const struct profile *profile)
{
    const struct profile_node *nodes = profile->nodes.items;
    SCOPED(subtrees) subtrees;
    subtrees_init(&subtrees, profile);
    uint64_t *weights = NEW_ARRAY(uint64_t, profile->nodes.count);
    AUTO_FREE uint32_t *depths = NEW_ARRAY(uint32_t, profile->functions.count);
    AUTO_FREE struct open_call *calls = NEW_ARRAY(struct open_call, profile->nodes.count);
    uint32_t depth = 0;
    for (uint32_t node = 1; node < profile->nodes.count; node++) { /* They are in preorder. */
        for (; depth > 0 && calls[depth].node != nodes[node].parent; depth--)
            depths[calls[depth].function] = calls[depth].outer_depth;
        uint32_t function = profile_frame_function(profile, nodes[node].frame);
        uint32_t outer_depth = depths[function];
        calls[++depth] = (struct open_call){node, function, outer_depth};
        depths[function] = depth;
        weights[node] = subtrees_cost(&subtrees, node).weight;
        if (outer_depth) { /* These stacks come back to the function, so its outer call loses them.
                            */
            uint64_t *outer = &weights[calls[outer_depth + 1].node];
            *outer -= MIN(*outer, weights[node]);
        }
    }
    return weights;
}
