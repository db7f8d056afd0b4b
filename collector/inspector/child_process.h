/* The parent's handle on its child process: it starts the process, exchanges messages with it under
 * a deadline, and kills it. One thread uses a handle, but any thread may call child_cancel. */
#pragma once
#include "collector/inspector/protocol.h"
#include "shared/base/thread.h"

struct child {
    pid_t pid; /* 0 while there is no process. */
    int64_t timeout_ms, deadline_ms;
    pthread_mutex_t mutex; /* Stops child_cancel from using a socket that is being replaced. */
    int socket;
    _Atomic bool cancelled;
};
#define CHILD_INITIALIZER ((struct child){.mutex = PTHREAD_MUTEX_INITIALIZER, .socket = -1})

enum child_outcome {
    CHILD_OK,
    CHILD_DIED,
    CHILD_TIMED_OUT,
    /* The call was cancelled (ERROR_BUSY) or the system failed (ERROR_SYSTEM). */
    CHILD_UNAVAILABLE,
};

/* Starts the process unless it is running, and sets how long all following exchanges may take
 * together. A failure is ERROR_BUSY or ERROR_SYSTEM. */
bool child_start(struct child *child, int64_t timeout_ms, struct error *err);
/* Records that the parent has run out of descriptors or memory, so inspector_can_start must try. */
void child_note_shortage(void);
/* Kills the process if it runs, and returns its wait status. */
int child_stop(struct child *child);
void child_cancel(struct child *child);

/* Sends a message to the running process and receives the next one. For any outcome but CHILD_OK,
 * the process is stopped and err says why. */
enum child_outcome child_exchange(struct child *child, const struct buffer *message,
                                  const struct descriptors *attached, struct buffer *received,
                                  struct error *err);
