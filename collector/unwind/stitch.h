/* Stitching adds the missing outer frames to a stack, from another sample of the same thread. A
 * history keeps each thread's stacks from one batch to the next. Only one worker may use it. */
#pragma once
#include "collector/unwind/unwinder.h"

struct history *history_create(size_t max_bytes);
void history_destroy(struct history *history);

/* Starts a batch. If memory is short, it deletes the histories of the longest idle threads. */
void history_begin(struct history *history, struct sample_batch *batch);
/* Deletes the history of every thread that the current batch used, so nothing of it remains. */
void history_discard_batch(struct history *history);

/* Returns a thread's history, which starts empty, or NULL while the memory budget is used up. The
 * key must differ between any two threads, even on different hosts. */
struct thread_history *history_thread(struct history *history, struct map_key key);
bool history_has_thread(const struct history *history, struct map_key key);

/* Returns whether a DWARF trace is so deep that later samples may not fit in the stack copy. */
bool stitch_is_deep(const struct trace *trace);

/* Records the frames of a complete DWARF trace in the thread's history. */
void stitch_record_dwarf(struct thread_history *thread, const struct trace *trace);

/* Completes a truncated DWARF trace, if the history knows its outermost frame. Appends that frame's
 * callers to trace->locations, and returns whether it did. */
bool stitch_dwarf(struct thread_history *thread, struct trace *trace);

/* Extends a full LBR call stack with the older calls from the thread's previous sample, and records
 * the result for the next sample. trace->locations must end with the sample's branches. Returns
 * whether any calls were appended. */
bool stitch_lbr(struct thread_history *thread, const struct decoded_sample *sample,
                unsigned hardware_depth, struct trace *trace);
