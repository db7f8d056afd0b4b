/* The parent's handle on its child process: it starts the process, exchanges messages with it under
 * a deadline, and kills it. One thread uses a handle, but any thread may call child_cancel. */
#pragma once
#include "collector/inspector/protocol.h"

struct child;

enum child_outcome {
    CHILD_OK,
    CHILD_DIED,
    CHILD_TIMED_OUT,
    /* The call was cancelled (ERROR_BUSY) or the system failed (ERROR_SYSTEM). The request is not
     * to blame. */
    CHILD_UNAVAILABLE,
};

struct child *child_create(void);
void child_destroy(struct child *child); /* Accepts NULL. */
void child_cancel(struct child *child);

/* Starts the process unless it is running, and waits until it has confined itself. A failure is
 * ERROR_BUSY or ERROR_SYSTEM. */
bool child_start(struct child *child, struct error *err);
bool child_is_running(const struct child *child);
void child_stop(struct child *child); /* Kills and reaps the process, if there is one. */

/* Sets how long all following exchanges may take together. */
void child_set_timeout(struct child *child, int64_t timeout_ms);
/* Sends a message to the running process and receives the next one. For any outcome but CHILD_OK,
 * the process is stopped and err says why. */
enum child_outcome child_exchange(struct child *child, const struct buffer *message,
                                  const struct descriptors *attached, struct buffer *received,
                                  struct error *err);
