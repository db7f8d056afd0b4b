/* Lets the kernel copy stacks past pages that a thread has never touched.
 *
 * The kernel's copy of a stack stops at the first page that is not present. A function with a
 * large, partly unused buffer leaves such a hole for good, and would hide its callers in every
 * sample. Reading a byte of the page makes the kernel map its shared page of zeroes there. That
 * changes nothing that the process can see and uses no memory, and later copies go through. */
#pragma once
#include "agent/process/tracker.h"

/* All zeroes is a valid start. One thread at a time. */
struct stack_holes {
    struct map seen; /* The ends of short copies, and how many each process has had. */
    ARRAY(struct short_copy) waiting;
    int64_t resume_ns; /* No holes are filled before this time, which bounds the cost. */
};

void stack_holes_deinit(struct stack_holes *holes);

/* Notes where a live thread's stack copy ends, if that is before the wanted_bytes. */
void stack_holes_note(struct stack_holes *holes, const struct thread *thread, uint64_t sp,
                      struct cursor copy, uint32_t wanted_bytes);
/* Fills the holes that have been noted, as far as the budget allows. */
void stack_holes_fill(struct stack_holes *holes);
