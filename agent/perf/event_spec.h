/* Parses events in perf's syntax, EVENT[/TERMS/][:MODIFIERS], into a plan's perf attributes. */
#pragma once
#include "agent/model/plan.h"
#include "shared/wire/arch.h"

enum {
    EVENT_DEFAULT_HZ = 19,
    /* The default limit on samples per second and CPU, for tracepoints and for software events
     * other than clocks. */
    EVENT_BUDGET_HZ = 1000,
    EVENT_MAX_HZ = 100000,
    EVENT_MAX_STACK_BYTES = 65528, /* The kernel's limit. */
};

/* The settings that an event has unless its own terms, such as /freq=99/, override them. */
struct event_defaults {
    const struct arch *arch; /* NULL if farstack does not know this architecture's registers. */
    uint64_t hz;
    enum wire_method method;
    uint32_t stack_bytes;
    bool defers_user_chain;
    uint64_t max_frames; /* 0 uses the kernel's limit. */
    const char *pmu_dir; /* NULL means PMU_SYSFS_DIR. Tests set another directory. */
};

/* Parses the value of --call-graph into defaults. */
bool event_spec_parse_call_graph(const char *text, struct event_defaults *defaults,
                                 struct error *err);

/* Adds each event of a comma-separated list to the plan. */
bool event_spec_parse(const char *text, const struct event_defaults *defaults, struct plan *plan,
                      struct error *err);
/* Call this after the last event_spec_parse. It adds the default event if the plan has none, and
 * checks that --stitch-lbr has an event to apply to. */
bool event_spec_complete(const struct event_defaults *defaults, struct plan *plan,
                         struct error *err);

/* Returns false for software events and tracepoints, which the kernel counts itself. */
bool event_is_hardware(const struct perf_event_attr *attr);
