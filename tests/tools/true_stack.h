/* Finds the true stack of a stopped thread. Where CFI does not tell a function's caller, it lets
 * the thread run on and watches where the function returns to. */
#pragma once
#include "shared/base/map.h"
#include "tests/tools/cfi_walk.h"

struct true_stack {
    struct tracee *tracee;
    struct cfi_walker walker;
    struct walked_stack stack;
    struct map failed_waits; /* For each address, how often it was awaited in vain. */
    bool has_run;            /* CFI alone was not enough. */

    /* These fields say what the thread was resumed for. */
    bool is_single_step;
    bool is_at_return;           /* The single step executes a return instruction. */
    struct walked_frame awaited; /* The thread runs until it gets here, unless pc is 0. */
    uint64_t previous_sp;
    unsigned step_count;
};

void true_stack_init(struct true_stack *truth, struct tracee *tracee);
void true_stack_deinit(struct true_stack *truth);

/* Starts a stack that holds only the thread's current instruction. */
void true_stack_begin(struct true_stack *truth);
/* Finds further callers. Returns true if the thread has to run for that. The caller then resumes it
 * as is_single_step says, and calls this function again at its next trap. */
bool true_stack_advance(struct true_stack *truth);
/* Notes that the thread has run for too long. Some functions never return, and after a few attempts
 * true_stack_advance no longer waits for them. */
void true_stack_give_up(struct true_stack *truth);
/* Call this before delivering a signal to a thread that true_stack_advance wants to run. */
void true_stack_await_handler(struct true_stack *truth);
