#include "collector/store/upkeep/warnings.h"

#include <stdio.h>
#include <unistd.h>

#include "collector/store/sqlite/lock_file.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    REPEAT_MS = 10 * 60 * 1000
};

static void publish(const struct warnings *warnings)
{
    char text[LOCK_FILE_BYTES] = {0}, *end = text;
    _Static_assert(sizeof warnings->kinds < sizeof text, "all warnings fit the lock file");
    for (size_t i = 0; i < WARNING_KIND_COUNT; i++)
        if (*warnings->kinds[i].text)
            end += sprintf(end, "%s\n", warnings->kinds[i].text);
    if (pwrite(warnings->lock_fd, text, sizeof text, 0) < 0)
        log_debug("the warnings cannot be written for `farstack status`: %m");
}

void warnings_init(struct warnings *warnings, int lock_fd)
{
    *warnings = (struct warnings){.lock_fd = lock_fd};
    publish(warnings);
}

void warnings_set(struct warnings *warnings, enum warning_kind kind, const char *format, ...)
{
    struct warning *warning = &warnings->kinds[kind];
    char text[sizeof warning->text];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (strcmp(text, warning->text) != 0) {
        memcpy(warning->text, text, sizeof text);
        publish(warnings);
    }
    if (clock_monotonic_ms() >= warning->log_at_ms) {
        log_warning("%s", text);
        warning->log_at_ms = clock_monotonic_ms() + REPEAT_MS;
    }
}

bool warnings_clear(struct warnings *warnings, enum warning_kind kind)
{
    if (!*warnings->kinds[kind].text)
        return false;
    warnings->kinds[kind] = (struct warning){0};
    publish(warnings);
    return true;
}
