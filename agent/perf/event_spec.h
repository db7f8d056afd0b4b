/* Events as users spell them, EVENT[/TERMS/][:MODIFIERS], turned into perf attributes. */
#pragma once
#include "agent/model/plan.h"
#include "shared/wire/arch.h"

enum {
    EVENT_DEFAULT_HZ = 19,
    EVENT_BUDGET_HZ = 1000, /* For tracepoints, and software events other than clocks. */
    EVENT_MAX_HZ = 100000,
    EVENT_MAX_STACK_BYTES = 65528, /* The kernel's limit. */
};

/* What an event's own terms can override. */
struct event_defaults {
    const struct arch *arch; /* NULL if its registers are unknown to us. */
    uint64_t hz;
    enum wire_method method;
    uint32_t stack_bytes;
    bool defers_user_chain;
    uint16_t max_frames; /* 0 for the kernel's setting. */
    const char *pmu_dir; /* NULL for this machine's. */
};

/* Reads the value of --call-graph. */
bool event_spec_parse_call_graph(const char *text, struct event_defaults *defaults,
                                 struct error *err);

/* Adds each event of a comma-separated list to the plan. */
bool event_spec_parse(const char *text, const struct event_defaults *defaults, struct plan *plan,
                      struct error *err);
/* Follows the last of those. Adds the default event to a plan that has none. */
bool event_spec_complete(const struct event_defaults *defaults, struct plan *plan,
                         struct error *err);

bool event_is_clock(const struct perf_event_attr *attr);
/* False for those that the kernel itself counts. */
bool event_is_hardware(const struct perf_event_attr *attr);
/* True if nothing can be sampled of it without kernel frames. */
bool event_needs_kernel(const struct plan_event *event);
