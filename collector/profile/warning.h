/* The lasting conditions of a collector that an operator must know of. /readyz, the metrics and
 * `farstack status` all show one list of them, which store/warnings.h keeps. */
#pragma once
#include <stdbool.h>

/* The lock file is laid out by these values, so new kinds go at the end. */
enum warning_kind {
    WARNING_DISK_FULL,
    WARNING_DAMAGE,
    WARNING_WRITES_FAILING,
    WARNING_LOCKED,
    WARNING_WRITER_STUCK,
    WARNING_INSPECTORS,
    WARNING_BATCHES_FAILING,
    WARNING_UPKEEP_FAILING,
    WARNING_OVER_MAX_SIZE,
    WARNING_CLOCK,
    WARNING_FORWARDING,
    WARNING_LOG_PINNED,
    WARNING_UNREADABLE, /* Only `farstack serve` has this. */
    WARNING_RETENTION_HELD,
    WARNING_FORWARDING_STUCK,
    WARNING_KIND_COUNT,
};

/* The work that a condition stops. */
enum duty {
    DUTY_NONE,
    DUTY_STORING,
    DUTY_EXPIRING,
    DUTY_FORWARDING,
    DUTY_READING,
    DUTY_COUNT,
};

extern const char *const duty_names[DUTY_COUNT];

struct warning_type {
    const char *name; /* Part of the HTTP API and of the metrics, so it must not change. */
    enum duty stops;
    const char *summary; /* It names no path, address or process, so anybody may see it. */
};

extern const struct warning_type warning_types[WARNING_KIND_COUNT];

enum {
    WARNING_TEXT_BYTES = 768
};

struct warning_list {
    /* The cause and the remedy, or an empty string while the condition does not hold. */
    char texts[WARNING_KIND_COUNT][WARNING_TEXT_BYTES];
};

/* A text of NULL stands for the kind's summary. */
void warning_list_set(struct warning_list *list, enum warning_kind kind, const char *text);
/* Returns whether no warning stops any duty. */
bool warning_list_is_ready(const struct warning_list *list);
