/* Stitching adds the missing outer frames to a stack, from another sample of the same thread.
 *
 * In these functions `stack` holds the batch's location for each frame of the sample, leaf first,
 * and `thread` is the history of the sample's thread. */
#pragma once
#include "collector/unwind/history.h"
#include "collector/unwind/unwinder.h"

/* Returns whether a DWARF trace uses so much stack that the thread's later samples may not fit in
 * the stack copy. */
bool stitch_is_deep(const struct trace *trace);

/* Records the frames of a complete DWARF trace in the thread's history. */
void stitch_record_dwarf(struct history *history, struct thread_history *thread,
                         const struct trace *trace, const struct location_list *stack);

/* Completes a truncated DWARF trace, if the history knows its outermost frame: the same location at
 * the same stack pointer. Appends that frame's callers to `stack`, and returns whether it did. */
bool stitch_dwarf(struct history *history, struct thread_history *thread, const struct trace *trace,
                  struct location_list *stack);

/* Extends a full LBR call stack with the older calls from the thread's previous sample, and records
 * the result for the next sample. `stack` must end with the sample's branches. Returns whether any
 * calls were appended to it. */
bool stitch_lbr(struct history *history, struct thread_history *thread,
                const struct decoded_sample *sample, unsigned hardware_depth,
                struct location_list *stack);
