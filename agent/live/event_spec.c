#include "agent/live/event_spec.h"

#include "shared/text.h"
#include "shared/units.h"

enum {
    MIN_CLOCK_PERIOD_NS = 10000 /* The kernel rounds shorter ones up, but not their weights. */
};

#define SOFTWARE(config) PERF_TYPE_SOFTWARE, PERF_COUNT_SW_##config
#define HARDWARE(config) PERF_TYPE_HARDWARE, PERF_COUNT_HW_##config

static const struct {
    const char *name;
    uint32_t type, config;
} known_events[] = {
    {"cpu-clock", SOFTWARE(CPU_CLOCK)},
    {"task-clock", SOFTWARE(TASK_CLOCK)},
    {"page-faults", SOFTWARE(PAGE_FAULTS)},
    {"faults", SOFTWARE(PAGE_FAULTS)},
    {"minor-faults", SOFTWARE(PAGE_FAULTS_MIN)},
    {"major-faults", SOFTWARE(PAGE_FAULTS_MAJ)},
    {"context-switches", SOFTWARE(CONTEXT_SWITCHES)},
    {"cs", SOFTWARE(CONTEXT_SWITCHES)},
    {"cpu-migrations", SOFTWARE(CPU_MIGRATIONS)},
    {"migrations", SOFTWARE(CPU_MIGRATIONS)},
    {"alignment-faults", SOFTWARE(ALIGNMENT_FAULTS)},
    {"emulation-faults", SOFTWARE(EMULATION_FAULTS)},
    {"cycles", HARDWARE(CPU_CYCLES)},
    {"cpu-cycles", HARDWARE(CPU_CYCLES)},
    {"instructions", HARDWARE(INSTRUCTIONS)},
    {"cache-references", HARDWARE(CACHE_REFERENCES)},
    {"cache-misses", HARDWARE(CACHE_MISSES)},
    {"branches", HARDWARE(BRANCH_INSTRUCTIONS)},
    {"branch-instructions", HARDWARE(BRANCH_INSTRUCTIONS)},
    {"branch-misses", HARDWARE(BRANCH_MISSES)},
    {"bus-cycles", HARDWARE(BUS_CYCLES)},
    {"stalled-cycles-frontend", HARDWARE(STALLED_CYCLES_FRONTEND)},
    {"stalled-cycles-backend", HARDWARE(STALLED_CYCLES_BACKEND)},
    {"ref-cycles", HARDWARE(REF_CPU_CYCLES)},
};

/* One event while it is being read. */
struct draft {
    struct event_defaults settings;
    struct perf_event_attr attr;
    uint64_t period; /* 0 to sample by frequency. */
    const char *name;
};

bool event_is_clock(const struct perf_event_attr *attr)
{
    return attr->type == PERF_TYPE_SOFTWARE &&
           (attr->config == PERF_COUNT_SW_CPU_CLOCK || attr->config == PERF_COUNT_SW_TASK_CLOCK);
}

bool event_needs_kernel(const struct perf_event_attr *attr)
{
    return attr->exclude_user ||
           (attr->type == PERF_TYPE_SOFTWARE && (attr->config == PERF_COUNT_SW_CONTEXT_SWITCHES ||
                                                 attr->config == PERF_COUNT_SW_CPU_MIGRATIONS));
}

static bool parse_method(const char *text, enum wire_method *method, struct error *err)
{
    if (strcmp(text, "dwarf") == 0)
        *method = WIRE_METHOD_DWARF;
    else if (strcmp(text, "fp") == 0)
        *method = WIRE_METHOD_FP;
    else if (strcmp(text, "none") == 0 || strcmp(text, "no") == 0)
        *method = WIRE_METHOD_NONE;
    else
        return error_set(err, ERROR_USAGE,
                         "'%s' is not a call-graph mode of this agent; use dwarf, fp or none",
                         text);
    return true;
}

static bool parse_stack_size(const char *text, uint32_t *stack_bytes, struct error *err)
{
    uint64_t bytes;
    if (!units_parse_size(text, &bytes, err))
        return false;
    if (bytes == 0 || bytes > 64 * KIB)
        return error_set(err, ERROR_USAGE, "a stack copy has 8 to %d bytes, not %s",
                         EVENT_MAX_STACK_BYTES, text);
    *stack_bytes = (uint32_t)MIN((bytes + 7) / 8 * 8, EVENT_MAX_STACK_BYTES);
    return true;
}

bool event_spec_parse_call_graph(const char *text, struct event_defaults *defaults,
                                 struct error *err)
{
    const char *size = text_after(text, "dwarf,");
    return parse_method(size ? "dwarf" : text, &defaults->method, err) &&
           (!size || parse_stack_size(size, &defaults->stack_bytes, err));
}

static bool parse_name(const char *name, struct perf_event_attr *attr, struct error *err)
{
    struct text_guess guess = {.word = name};
    for (size_t i = 0; i < COUNT_OF(known_events); i++) {
        if (strcmp(known_events[i].name, name) == 0) {
            attr->type = known_events[i].type;
            attr->config = known_events[i].config;
            return true;
        }
        text_guess_consider(&guess, known_events[i].name);
    }
    if (guess.best)
        return error_set(err, ERROR_USAGE, "unknown event '%s'; did you mean '%s'?", name,
                         guess.best);
    return error_set(err, ERROR_USAGE,
                     "unknown event '%s'; use one of perf's software or generic hardware events, "
                     "such as cpu-clock, page-faults, context-switches or cycles",
                     name);
}

static bool parse_term(char *term, struct draft *draft, struct error *err)
{
    char *value = term;
    const char *key = strsep(&value, "=");
    if (!value || !*value)
        return error_set(err, ERROR_USAGE, "the term '%s' needs a value, as in period=100", key);
    if (strcmp(key, "period") == 0)
        return units_parse_count(value, event_is_clock(&draft->attr) ? MIN_CLOCK_PERIOD_NS : 1,
                                 WIRE_MAX_WEIGHT, &draft->period, err);
    if (strcmp(key, "freq") == 0) {
        draft->period = 0;
        return units_parse_count(value, 1, EVENT_MAX_HZ, &draft->settings.hz, err);
    }
    if (strcmp(key, "call-graph") == 0)
        return parse_method(value, &draft->settings.method, err);
    if (strcmp(key, "stack-size") == 0)
        return parse_stack_size(value, &draft->settings.stack_bytes, err);
    if (strcmp(key, "name") != 0)
        return error_set(err, ERROR_USAGE,
                         "unknown term '%s'; use period, freq, call-graph, stack-size or name",
                         key);
    draft->name = value;
    return true;
}

static bool parse_modifiers(const char *modifiers, struct perf_event_attr *attr, struct error *err)
{
    const char *unknown = modifiers + strspn(modifiers, "uk");
    if (*unknown)
        return error_set(
            err, ERROR_USAGE,
            "'%c' is not a modifier of this agent; use u for user or k for kernel code", *unknown);
    attr->exclude_user = *modifiers && !strchr(modifiers, 'u');
    attr->exclude_kernel = *modifiers && !strchr(modifiers, 'k');
    attr->exclude_hv = *modifiers != '\0';
    return true;
}

static bool complete_attr(struct draft *draft, struct error *err)
{
    struct perf_event_attr *attr = &draft->attr;
    const struct event_defaults *settings = &draft->settings;
    attr->size = sizeof *attr;
    attr->sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
    attr->sample_id_all = true;
    attr->exclude_idle = event_is_clock(attr);
    attr->freq = draft->period == 0;
    attr->sample_period = attr->freq ? settings->hz : draft->period;
    /* Asked for with a fixed period, this field makes a software event sample every occurrence. */
    if (attr->freq)
        attr->sample_type |= PERF_SAMPLE_PERIOD;

    if (settings->method != WIRE_METHOD_NONE)
        attr->sample_type |= PERF_SAMPLE_CALLCHAIN;
    if (settings->method == WIRE_METHOD_FP && settings->arch)
        attr->sample_regs_user = settings->arch->perf_fp_regs;
    if (settings->method == WIRE_METHOD_DWARF) {
        if (!settings->arch)
            return error_set(err, ERROR_USAGE,
                             "this processor's stacks cannot be unwound; use --call-graph fp");
        attr->sample_type |= PERF_SAMPLE_STACK_USER;
        attr->sample_stack_user = settings->stack_bytes;
        attr->sample_regs_user = settings->arch->perf_dwarf_regs;
        attr->exclude_callchain_user = true;
    }
    if (attr->sample_regs_user)
        attr->sample_type |= PERF_SAMPLE_REGS_USER;
    return true;
}

static bool add_event(struct profile *profile, const char *name, const struct draft *draft,
                      struct error *err)
{
    if (profile->events.count == WIRE_MAX_EVENTS)
        return error_set(err, ERROR_USAGE, "there can be at most %d events", WIRE_MAX_EVENTS);
    ARRAY_EACH (event, profile->events)
        if (strcmp(event->name, name) == 0)
            return error_set(err, ERROR_USAGE,
                             "two events are named '%s'; tell them apart with /name=NAME/", name);
    ARRAY_PUSH(profile->events,
               (struct profile_event){string_copy(name), draft->settings.method, draft->attr});
    return true;
}

static bool parse_event(char *text, const struct event_defaults *defaults, struct profile *profile,
                        struct error *err)
{
    bool has_terms = text[strcspn(text, "/:")] == '/';
    const char *name = strsep(&text, "/:");
    char *terms = has_terms ? strsep(&text, "/") : NULL;
    if (has_terms && !text)
        return error_set(err, ERROR_USAGE, "the terms need a closing '/'");
    const char *modifiers = text ? text + (*text == ':') : "";

    struct draft draft = {.settings = *defaults};
    if (!parse_name(name, &draft.attr, err))
        return false;
    for (char *term; (term = strsep(&terms, ","));)
        if (*term && !parse_term(term, &draft, err))
            return false;
    AUTO_FREE char *spelling = string_format("%s%s%s", name, *modifiers ? ":" : "", modifiers);
    return parse_modifiers(modifiers, &draft.attr, err) && complete_attr(&draft, err) &&
           add_event(profile, draft.name ?: spelling, &draft, err);
}

static size_t first_event_length(const char *text)
{
    size_t length = 0;
    for (bool in_terms = false; text[length] && (in_terms || text[length] != ','); length++)
        in_terms ^= text[length] == '/';
    return length;
}

bool event_spec_parse(const char *text, const struct event_defaults *defaults,
                      struct profile *profile, struct error *err)
{
    for (;; text++) {
        size_t length = first_event_length(text);
        AUTO_FREE char *event = string_copy_n(text, length);
        if (!parse_event(event, defaults, profile, err))
            return error_wrap(err, "%.*s", (int)length, text);
        text += length;
        if (!*text)
            return true;
    }
}
