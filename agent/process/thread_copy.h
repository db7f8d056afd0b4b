/* A thread and its process as they were at some moment, for samples that are encoded after the
 * thread may have called exec or exited. All zeroes is an empty copy. It must not be moved. */
#pragma once
#include "agent/process/tracker.h"

struct thread_copy {
    struct thread thread;
    struct process process;
};

void thread_copy_set(struct thread_copy *copy, const struct thread *thread);
void thread_copy_deinit(struct thread_copy *copy);
