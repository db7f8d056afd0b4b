/* Extends a full LBR call stack with the older calls in its thread's previous sample. */
#pragma once
#include "collector/unwind/decoded_sample.h"
#include "collector/unwind/history.h"

/* The stack ends with the sample's branches. Appends to it, and returns whether it has. */
bool lbr_stitch(struct history *history, struct thread_history *thread,
                const struct decoded_sample *sample, unsigned hardware_depth,
                struct location_list *stack);
