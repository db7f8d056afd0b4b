/* Stitching adds the missing outer frames to a stack, from other samples of the same thread. A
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

/* Records which caller each frame of the thread's next sample has. In these two functions, the `sp`
 * of an LBR frame stands for its hardware slot and its target, and a frame with 0 there is left
 * out. */
void stitch_record(struct thread_history *thread, const struct trace *trace);

/* Appends the callers of the trace's outermost frame, if the history knows only one way to that
 * frame and trusts it. Returns whether it did. The new frames have locations but no addresses. */
bool stitch_extend(struct thread_history *thread, struct trace *trace);
