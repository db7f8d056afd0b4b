/* Finds the callers that only pass their cost on, which crowd the top of a ranking by total.
 *
 * Such a function spends next to nothing itself, and another row shows its cost: nearly all of it
 * goes to one callee, which has hardly any other caller. The last function before a call into
 * another module stays, because it shows where a program enters a library or the kernel. So does
 * the last name before code that has none. The code that starts programs and threads, such as main,
 * passes its cost on however many callees it has. */
#pragma once
#include "collector/query/reports/ranking.h"

/* The callee that takes most of a function's cost. Callees of one name count as one. */
struct main_callee {
    const struct ranked_row *row;
    uint64_t weight; /* How much of the function's total goes to it. */
    bool is_unnamed;
};

/* Returns whether `part` is so little of `whole` that folding may hide it. */
bool pass_through_is_negligible(uint64_t part, uint64_t whole);

bool passes_cost_on(const struct ranked_row *caller, bool is_unnamed, struct main_callee callee);

/* Returns, for each of the profile's nodes, the weight that its parent's function passes to it. A
 * stack counts only for a function's innermost call. The caller frees the array. */
uint64_t *pass_through_weigh_calls(const struct profile *profile);
