/* Completes a stack that is deeper than its copy from another sample of its thread that had the
 * outermost frame too: the same address at the same position on the stack. */
#pragma once
#include "collector/unwind/history.h"
#include "collector/unwind/unwinder.h"

/* Whether the trace is deep enough that its thread may soon outgrow the copy. */
bool stack_stitch_is_deep(const struct trace *trace);

/* In both, stack holds the location of each of the trace's frames. */
void stack_stitch_remember(struct history *history, struct thread_history *thread,
                           const struct trace *trace, const struct location_list *stack);
/* For a truncated trace. Appends to the stack, and returns whether it has. */
bool stack_stitch_extend(struct history *history, struct thread_history *thread,
                         const struct trace *trace, struct location_list *stack);
