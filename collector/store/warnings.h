/* The running collector's warnings, which are the one source of truth about its health. Each is
 * logged when it begins and now and then while it lasts. This process reads them from memory, and
 * other processes from the lock file (directory.h).
 *
 * Any thread may call these functions, but only one at a time may change a given kind. No lock is
 * held while the disk is written, so a disk that hangs does not block warnings_list. */
#pragma once
#include <pthread.h>
#include <stdint.h>

#include "collector/profile/warning.h"
#include "shared/base/error.h"

struct warnings {
    int lock_fd;
    pthread_mutex_t lock; /* Guards the fields below. */
    struct warning_list list;
    int64_t log_at_ms[WARNING_KIND_COUNT];
};

/* Borrows the lock file's descriptor, and removes the warnings of an earlier collector. */
void warnings_init(struct warnings *warnings, int lock_fd);
void warnings_set(struct warnings *warnings, enum warning_kind kind, const char *format, ...)
    PRINTF_LIKE(3);
/* Sets a warning whose text is its kind's summary. This writes nothing to the lock file. */
void warnings_raise(struct warnings *warnings, enum warning_kind kind);
/* Returns whether the warning was set. */
bool warnings_clear(struct warnings *warnings, enum warning_kind kind);

bool warnings_has(struct warnings *warnings, enum warning_kind kind);
void warnings_list(struct warnings *warnings, struct warning_list *list);
