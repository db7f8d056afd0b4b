/* The lasting conditions that an operator must know of. Each is logged when it begins and now and
 * then while it lasts, and `farstack status` shows it. Only the writer thread uses this. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

enum warning_kind {
    WARNING_CLOCK,
    WARNING_DISK_FULL,
    WARNING_LOG_PINNED,
    WARNING_DAMAGE,
    WARNING_KIND_COUNT,
};

struct warnings {
    int lock_fd; /* The warnings are published in the lock file (sqlite/lock_file.h). */
    struct warning {
        char text[800]; /* Empty while the condition does not hold. */
        int64_t log_at_ms;
    } kinds[WARNING_KIND_COUNT];
};

/* Borrows the descriptor, and removes the warnings of an earlier collector. */
void warnings_init(struct warnings *warnings, int lock_fd);
void warnings_set(struct warnings *warnings, enum warning_kind kind, const char *format, ...)
    PRINTF_LIKE(3);
/* Returns whether the warning was set. */
bool warnings_clear(struct warnings *warnings, enum warning_kind kind);
