/* The parent's handle on a child process that answers messages. One thread, but for cancelling. */
#pragma once
#include "shared/base/buffer.h"

struct child;

enum child_outcome {
    CHILD_ANSWERED,
    CHILD_DIED,
    CHILD_TIMED_OUT,
    CHILD_UNAVAILABLE, /* It was cancelled or cannot start: the request is not to blame. */
};

struct child *child_create(void);
void child_destroy(struct child *child); /* Accepts NULL. */
void child_cancel(struct child *child);

bool child_is_running(const struct child *child);
void child_stop(struct child *child); /* Kills and reaps the process, if there is one. */

/* Starts the process if need be. Unless it answers, it is stopped and err says why. */
enum child_outcome child_exchange(struct child *child, const struct buffer *request,
                                  int64_t timeout_ms, struct buffer *reply, struct error *err);
