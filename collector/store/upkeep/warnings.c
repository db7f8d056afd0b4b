#include "collector/store/warnings.h"

#include <stdio.h>

#include "collector/store/sqlite/lock_file.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    REPEAT_MS = 10 * 60 * 1000
};

void warnings_init(struct warnings *warnings, int lock_fd)
{
    *warnings = (struct warnings){lock_fd, PTHREAD_MUTEX_INITIALIZER};
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++)
        lock_file_write_warning(lock_fd, kind, "");
}

/* Sets the warning in memory, signals it and logs it. */
static void record(struct warnings *warnings, enum warning_kind kind, const char *text)
{
    pthread_mutex_lock(&warnings->lock);
    bool has_changed = strcmp(text, warnings->list.texts[kind]) != 0;
    warning_list_set(&warnings->list, kind, text);
    bool is_due = clock_monotonic_ms() >= warnings->log_at_ms[kind];
    if (is_due)
        warnings->log_at_ms[kind] = clock_monotonic_ms() + REPEAT_MS;
    pthread_mutex_unlock(&warnings->lock);
    if (has_changed)
        lock_file_signal(warnings->lock_fd, SIGNAL_FIRST_WARNING + kind, true);
    if (is_due && kind != WARNING_FORWARDING) /* The forwarder logs its own failures. */
        log_warning("%s", text);
}

void warnings_set(struct warnings *warnings, enum warning_kind kind, const char *format, ...)
{
    char text[WARNING_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    /* The text comes first, so that whoever sees the signal or the log finds it. */
    struct warning_list before;
    warnings_list(warnings, &before);
    if (strcmp(text, before.texts[kind]) != 0)
        lock_file_write_warning(warnings->lock_fd, kind, text);
    record(warnings, kind, text);
}

void warnings_raise(struct warnings *warnings, enum warning_kind kind)
{
    record(warnings, kind, warning_types[kind].summary);
}

bool warnings_clear(struct warnings *warnings, enum warning_kind kind)
{
    if (!warnings_has(warnings, kind))
        return false;
    lock_file_signal(warnings->lock_fd, SIGNAL_FIRST_WARNING + kind, false);
    HOLD_LOCK(&warnings->lock);
    warning_list_set(&warnings->list, kind, "");
    warnings->log_at_ms[kind] = 0;
    return true;
}

bool warnings_has(struct warnings *warnings, enum warning_kind kind)
{
    HOLD_LOCK(&warnings->lock);
    return *warnings->list.texts[kind] != '\0';
}

void warnings_list(struct warnings *warnings, struct warning_list *list)
{
    HOLD_LOCK(&warnings->lock);
    *list = warnings->list;
}
