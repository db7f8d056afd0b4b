#include "collector/model/event.h"

#include <string.h>

#include "shared/base/memory.h"

static const struct event_type known_types[] = {
    {"cpu-clock", EVENT_UNIT_NANOSECONDS, EVENT_SUM},
    {"task-clock", EVENT_UNIT_NANOSECONDS, EVENT_SUM},
    {"offcpu", EVENT_UNIT_NANOSECONDS, EVENT_SUM, .is_wait = true},
};

struct event_type event_type_of(const char *name)
{
    /* perf's modifiers follow a colon, and its terms follow a slash. */
    size_t length = strcspn(name, ":/");
    struct event_type type = {name, EVENT_UNIT_COUNT, EVENT_SUM};
    for (size_t i = 0; i < COUNT_OF(known_types); i++)
        if (strlen(known_types[i].name) == length && memcmp(known_types[i].name, name, length) == 0)
            type = known_types[i];
    type.name = name;
    return type;
}

const char *event_unit_name(enum event_unit unit)
{
    static const char *const names[] = {
        [EVENT_UNIT_COUNT] = "count",
        [EVENT_UNIT_NANOSECONDS] = "nanoseconds",
        [EVENT_UNIT_BYTES] = "bytes",
    };
    return names[unit];
}

const char *event_rate_unit(const char *name)
{
    struct event_type type = event_type_of(name ?: "");
    if (!event_is_time(type))
        return NULL;
    return type.is_wait ? "threads" : "cores";
}
