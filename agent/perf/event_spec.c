/* The parser splits a list into events, and each event into its name, terms and modifiers. Each of
 * the three parts updates a `struct draft`, from which complete_attr then builds the attributes.
 * Nothing is opened here: perf_open.c later adapts the attributes to what the kernel supports. */
#include "agent/perf/event_spec.h"

#include <errno.h>

#include "agent/perf/event_catalog.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

#define MAX_PRECISION 3
/* The kernel rounds a clock's shorter period up to this, yet still reports the shorter period. */
#define MIN_CLOCK_PERIOD_NS 10000
#define MODIFIERS "ukhpPGH"

/* An event that is being parsed. */
struct draft {
    struct event_defaults settings;
    struct perf_event_attr attr;
    uint64_t period; /* 0 means that the event is sampled by frequency. */
    bool has_own_hz, has_budget, wants_most_precise, wants_taken_branches;
    const char *name;         /* The value of the name= term, or NULL. */
    const char *pmu;          /* The PMU, if the event is written PMU/TERMS/. Otherwise NULL. */
    struct buffer *pmu_terms; /* The terms that select the PMU's event. They become its name. */
};

bool event_is_hardware(const struct perf_event_attr *attr)
{
    return attr->type != PERF_TYPE_SOFTWARE && attr->type != PERF_TYPE_TRACEPOINT;
}

static bool parse_method(const char *text, enum wire_method *method, struct error *err)
{
    if (strcmp(text, "dwarf") == 0)
        *method = WIRE_METHOD_DWARF;
    else if (strcmp(text, "fp") == 0)
        *method = WIRE_METHOD_FP;
    else if (strcmp(text, "lbr") == 0)
        *method = WIRE_METHOD_LBR;
    else if (strcmp(text, "none") == 0 || strcmp(text, "no") == 0)
        *method = WIRE_METHOD_NONE;
    else
        return error_set(err, ERROR_USAGE,
                         "'%s' is not a call-graph mode of this agent; use dwarf, fp, lbr or none",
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

static bool is_call_graph_option(const char *word)
{
    return strcmp(word, "defer") == 0 || (*word >= '0' && *word <= '9');
}

/* Parses one word that follows the call-graph mode, such as the 8192 in "dwarf,8192". */
static bool parse_call_graph_option(const char *word, struct event_defaults *settings,
                                    struct error *err)
{
    bool is_defer = strcmp(word, "defer") == 0;
    if (settings->method == WIRE_METHOD_DWARF && !is_defer)
        return parse_stack_size(word, &settings->stack_bytes, err);
    if (settings->method != WIRE_METHOD_FP || !is_call_graph_option(word))
        return error_set(err, ERROR_USAGE,
                         "'%s' does not go with this mode; use dwarf,BYTES, fp,FRAMES or fp,defer",
                         word);
    settings->defers_user_chain |= is_defer;
    return is_defer || units_parse_count(word, 1, WIRE_MAX_CHAIN, &settings->max_frames, err);
}

bool event_spec_parse_call_graph(const char *text, struct event_defaults *defaults,
                                 struct error *err)
{
    AUTO_FREE char *words = string_copy(text);
    char *rest = words;
    defaults->defers_user_chain = false;
    if (!parse_method(strsep(&rest, ","), &defaults->method, err))
        return false;
    while (rest)
        if (!parse_call_graph_option(strsep(&rest, ","), defaults, err))
            return false;
    return true;
}

/* Sets one bit field of the PMU's configuration. A field without a value is set to 1. */
static bool parse_field(const char *key, const char *value, struct draft *draft, struct error *err)
{
    uint64_t number = 1;
    if (value) {
        char *end;
        errno = 0;
        number = strtoull(value, &end, strpbrk(value, "xX") ? 16 : 10);
        if (errno || *end || *value < '0' || *value > '9')
            return error_set(err, ERROR_USAGE, "the term '%s' needs a number, as in %s=0x1", key,
                             key);
    }
    return pmu_set_field(draft->settings.pmu_dir, draft->pmu, key, number, &draft->attr, err);
}

/* Sets the attributes for a named event of draft->pmu, as in cpu/instructions/. */
static bool parse_pmu_event(const char *name, struct draft *draft, struct error *err)
{
    AUTO_FREE char *terms = pmu_read_alias(draft->settings.pmu_dir, draft->pmu, name);
    for (char *rest = terms; rest;) {
        char *value = strsep(&rest, ",");
        const char *key = strsep(&value, "=");
        /* In sysfs, a value of "?" means that the user must supply the value. */
        bool is_set = strcmp(key, "period") != 0 && !(value && *value == '?');
        if (is_set && !parse_field(key, value, draft, err))
            return false;
    }
    if (terms)
        return true;

    struct perf_event_attr named = {0};
    if (!event_name_find(name, &named) || !event_is_hardware(&named))
        return parse_field(name, NULL, draft, err);
    if (named.type != PERF_TYPE_RAW) {
        /* On a hybrid processor, the upper 32 bits of config select the PMU. */
        if (strcmp(draft->pmu, "cpu") != 0)
            named.config |= (uint64_t)draft->attr.type << 32;
        draft->attr.type = named.type;
    }
    draft->attr.config = named.config;
    return true;
}

static bool parse_pmu_term(const char *key, const char *value, struct draft *draft,
                           struct error *err)
{
    if (!draft->pmu)
        return error_set(err, ERROR_USAGE,
                         "unknown term '%s'; use period, freq, call-graph, stack-size, max-stack, "
                         "branch_type or name",
                         key);
    buffer_printf(draft->pmu_terms, "%s%s%s%s", draft->pmu_terms->size ? "," : "", key,
                  value ? "=" : "", value ?: "");
    return value ? parse_field(key, value, draft, err) : parse_pmu_event(key, draft, err);
}

static bool parse_term(char *term, struct draft *draft, struct error *err)
{
    if (is_call_graph_option(term))
        return parse_call_graph_option(term, &draft->settings, err);
    char *value = term;
    const char *key = strsep(&value, "=");
    if (!value && draft->pmu)
        return parse_pmu_term(key, NULL, draft, err);
    if (!value || !*value)
        return error_set(err, ERROR_USAGE, "the term '%s' needs a value, as in period=100", key);
    if (strcmp(key, "period") == 0)
        return units_parse_count(value, event_is_clock(&draft->attr) ? MIN_CLOCK_PERIOD_NS : 1,
                                 WIRE_MAX_WEIGHT, &draft->period, err);
    if (strcmp(key, "freq") == 0) {
        draft->period = 0;
        draft->has_own_hz = true;
        return units_parse_count(value, 1, EVENT_MAX_HZ, &draft->settings.hz, err);
    }
    if (strcmp(key, "call-graph") == 0)
        return event_spec_parse_call_graph(value, &draft->settings, err);
    if (strcmp(key, "stack-size") == 0)
        return parse_stack_size(value, &draft->settings.stack_bytes, err);
    if (strcmp(key, "max-stack") == 0)
        return units_parse_count(value, 1, WIRE_MAX_CHAIN, &draft->settings.max_frames, err);
    if (strcmp(key, "branch_type") == 0) {
        draft->wants_taken_branches = true;
        return strcmp(value, "any") == 0 ||
               error_set(err, ERROR_USAGE, "the only branch_type of this agent is any");
    }
    if (strcmp(key, "name") != 0)
        return parse_pmu_term(key, value, draft, err);
    draft->name = value;
    return true;
}

static bool parse_modifiers(const char *modifiers, struct draft *draft, struct error *err)
{
    const char *unknown = modifiers + strspn(modifiers, MODIFIERS);
    if (*unknown)
        return error_set(err, ERROR_USAGE,
                         "'%c' is not a modifier of this agent; use u, k or h for user, kernel or "
                         "hypervisor code, and p, pp, ppp or P for precision",
                         *unknown);
    struct perf_event_attr *attr = &draft->attr;
    if (strpbrk(modifiers, "ukh")) {
        attr->exclude_user = !strchr(modifiers, 'u');
        attr->exclude_kernel = !strchr(modifiers, 'k');
        attr->exclude_hv = !strchr(modifiers, 'h');
    }
    unsigned precision = 0;
    for (const char *letter = modifiers; *letter; letter++)
        precision += *letter == 'p';
    if (precision > MAX_PRECISION)
        return error_set(err, ERROR_USAGE, "the highest precision is ppp");
    /* Precision and guest filters apply only to hardware events. */
    if (event_is_hardware(attr)) {
        draft->wants_most_precise = strchr(modifiers, 'P');
        attr->precise_ip = draft->wants_most_precise ? MAX_PRECISION : precision;
        attr->exclude_guest = !strchr(modifiers, 'G');
        attr->exclude_host = !attr->exclude_guest && !strchr(modifiers, 'H');
    }
    return true;
}

static bool complete_attr(struct draft *draft, bool stitches_lbr, struct error *err)
{
    struct perf_event_attr *attr = &draft->attr;
    const struct event_defaults *settings = &draft->settings;
    attr->size = sizeof *attr;
    attr->sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
    attr->sample_id_all = true;
    attr->exclude_idle = event_is_clock(attr);
    attr->freq = draft->period == 0;
    draft->has_budget =
        attr->freq && !draft->has_own_hz && !event_is_hardware(attr) && !event_is_clock(attr);
    uint64_t hz = draft->has_budget ? MAX(settings->hz, EVENT_BUDGET_HZ) : settings->hz;
    attr->sample_period = attr->freq ? hz : draft->period;
    /* If an event with a fixed period requests PERF_SAMPLE_PERIOD, the kernel samples every
     * occurrence of a software event and ignores the period. */
    if (attr->freq)
        attr->sample_type |= PERF_SAMPLE_PERIOD;

    if (settings->method != WIRE_METHOD_NONE) {
        attr->sample_type |= PERF_SAMPLE_CALLCHAIN;
        attr->sample_max_stack = (uint16_t)settings->max_frames;
    }
    attr_set_flag(attr, ATTR_DEFER_CALLCHAIN, settings->defers_user_chain);
    if (settings->method == WIRE_METHOD_LBR) {
        attr->sample_type |= PERF_SAMPLE_BRANCH_STACK;
        attr->branch_sample_type = PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_CALL_STACK |
                                   PERF_SAMPLE_BRANCH_NO_FLAGS | PERF_SAMPLE_BRANCH_NO_CYCLES |
                                   (stitches_lbr ? PERF_SAMPLE_BRANCH_HW_INDEX : 0);
    }
    if (draft->wants_taken_branches) {
        if (!event_is_hardware(attr))
            return error_set(err, ERROR_USAGE,
                             "only hardware events record branches; use cycles/branch_type=any/");
        if (settings->method == WIRE_METHOD_LBR)
            return error_set(
                err, ERROR_USAGE,
                "the LBR holds either branches or a call stack; use call-graph dwarf, fp or none");
        attr->sample_type |= PERF_SAMPLE_BRANCH_STACK;
        attr->branch_sample_type = PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_ANY;
    }
    if (settings->method == WIRE_METHOD_FP && settings->arch)
        attr->sample_regs_user = settings->arch->perf_fp_regs;
    if (settings->method == WIRE_METHOD_DWARF) {
        if (!settings->arch)
            return error_set(err, ERROR_USAGE,
                             "this processor's stacks cannot be unwound; use --call-graph fp");
        attr->sample_type |= PERF_SAMPLE_STACK_USER;
        attr->sample_stack_user = settings->stack_bytes;
        attr->sample_regs_user = settings->arch->perf_dwarf_regs;
    }
    if (attr->sample_regs_user)
        attr->sample_type |= PERF_SAMPLE_REGS_USER;
    return true;
}

/* Turns the plan's last event into offcpu. Its weights are measured waiting times, so its samples
 * need not report a period. Its frequency becomes the limit on stack samples per second. */
static bool complete_offcpu(struct plan *plan, const struct draft *draft, struct error *err)
{
    struct plan_event *event = &plan->events.items[plan->events.count - 1];
    ARRAY_EACH (other, plan->events)
        if (other->is_offcpu)
            return error_set(err, ERROR_USAGE, "offcpu can be given only once");
    if (event->method == WIRE_METHOD_LBR)
        return error_set(err, ERROR_USAGE, "a wait has no LBR; use offcpu/call-graph=dwarf/");
    struct perf_event_attr *attr = &event->attr;
    if (attr->exclude_user)
        return error_set(err, ERROR_USAGE, "the only modifier of offcpu is u, for user frames");
    event->is_offcpu = true;
    event->has_rate_budget = false;
    event->offcpu.budget_hz = attr->freq ? attr->sample_freq : 0;
    attr->freq = false;
    attr->sample_period = draft->period ?: 1;
    attr->sample_type &= ~(uint64_t)(PERF_SAMPLE_PERIOD | PERF_SAMPLE_IP);
    /* A deferred callchain would arrive only after the wait has ended. */
    attr_set_flag(attr, ATTR_DEFER_CALLCHAIN, false);
    return true;
}

static bool has_event(const struct plan *plan, const char *name)
{
    ARRAY_EACH (event, plan->events)
        if (strcmp(event->name, name) == 0)
            return true;
    return false;
}

/* Adds the event to the plan. Events with the same name would be added up in reports, so if the
 * name is taken, the event is stored under the whole text that the user wrote. */
static bool add_event(struct plan *plan, const char *name, const char *spelling,
                      const struct draft *draft, struct error *err)
{
    if (plan->events.count == WIRE_MAX_EVENTS)
        return error_set(err, ERROR_USAGE, "there can be at most %d events", WIRE_MAX_EVENTS);
    if (has_event(plan, name)) {
        if (draft->name || has_event(plan, spelling))
            return error_set(err, ERROR_USAGE,
                             "two events are named '%s'; tell them apart with /name=NAME/", name);
        log_info("another event is named '%s', so this one is stored as '%s'", name, spelling);
        name = spelling;
    }
    enum wire_method method = draft->settings.method;
    struct plan_event event = {
        .name = string_copy(name),
        .method = method,
        .attr = draft->attr,
        .lbr_depth = method == WIRE_METHOD_LBR ? pmu_lbr_depth(draft->settings.pmu_dir) : 0,
        .has_rate_budget = draft->has_budget,
        .wants_most_precise = draft->wants_most_precise};
    ARRAY_PUSH(plan->events, event);
    return true;
}

/* An event as the user wrote it, NAME/TERMS/MODIFIERS. The fields point into that text. */
struct spelling {
    char *name, *terms; /* terms is NULL if the event has no slashes. */
    const char *modifiers;
};

/* Splits the text in place. Modifiers may come before or after the terms. A word after a colon that
 * is not a list of modifiers is the second half of a tracepoint's name. */
static bool split_event(char *text, struct spelling *out, struct error *err)
{
    out->name = strsep(&text, "/");
    out->terms = strsep(&text, "/");
    if (out->terms && !text)
        return error_set(err, ERROR_USAGE, "the terms need a closing '/'");
    out->modifiers = text ? text + (*text == ':') : "";

    char *colon = strchr(out->name, ':');
    if (!colon)
        return true;
    *colon = '\0';
    bool is_known_name = event_name_find(out->name, &(struct perf_event_attr){0});
    bool has_only_modifiers = colon[1 + strspn(colon + 1, MODIFIERS)] == '\0';
    if (!is_known_name && !has_only_modifiers) {
        *colon = ':';
        colon = strchr(colon + 1, ':');
        if (!colon)
            return true;
        *colon = '\0';
    }
    if (*out->modifiers)
        return error_set(err, ERROR_USAGE, "write all modifiers after the terms");
    out->modifiers = colon + 1;
    return true;
}

static bool parse_name(const struct spelling *spelling, struct draft *draft, struct error *err)
{
    const char *name = spelling->name, *root = draft->settings.pmu_dir;
    const char *colon = strchr(name, ':');
    if (event_name_find(name, &draft->attr))
        return true;
    if (colon) {
        AUTO_FREE char *subsystem = string_copy_n(name, (size_t)(colon - name));
        draft->attr.type = PERF_TYPE_TRACEPOINT;
        return tracepoint_find(subsystem, colon + 1, &draft->attr.config, err);
    }
    if (spelling->terms && pmu_read_type(root, name, &draft->attr.type)) {
        draft->pmu = name;
        return true;
    }
    if (spelling->terms && (strcmp(name, "cpu") == 0 || text_starts_with(name, "cpu_")))
        return error_set(err, ERROR_SYSTEM,
                         "this processor or virtual machine has no PMU named '%s' in %s; use "
                         "-e cpu-clock",
                         name, root);
    AUTO_FREE char *pmu = pmu_find_alias(root, name);
    if (!pmu || !pmu_read_type(root, pmu, &draft->attr.type))
        return event_name_explain(name, err);
    draft->pmu = pmu;
    bool is_valid = parse_pmu_event(name, draft, err);
    draft->pmu = NULL;
    return is_valid;
}

static bool parse_event(const char *text, const char *group_modifiers,
                        const struct event_defaults *defaults, struct plan *plan, struct error *err)
{
    if (!*text)
        return error_set(err, ERROR_USAGE, "an event is missing; look for a stray comma");
    AUTO_FREE char *parts = string_copy(text);
    struct spelling spelling = {.modifiers = ""};
    SCOPED_BUFFER pmu_terms = {0};
    struct draft draft = {.settings = *defaults, .pmu_terms = &pmu_terms};
    draft.settings.pmu_dir = defaults->pmu_dir ?: PMU_SYSFS_DIR;
    if (!split_event(parts, &spelling, err) || !parse_name(&spelling, &draft, err))
        return false;
    while (spelling.terms) {
        char *term = strsep(&spelling.terms, ",");
        if (*term && !parse_term(term, &draft, err))
            return false;
    }
    AUTO_FREE char *modifiers = string_format("%s%s", spelling.modifiers, group_modifiers);
    AUTO_FREE char *name =
        draft.pmu ? string_format("%s/%s/%s", draft.pmu, buffer_string(&pmu_terms), modifiers)
                  : string_format("%s%s%s", spelling.name, *modifiers ? ":" : "", modifiers);
    return parse_modifiers(modifiers, &draft, err) &&
           complete_attr(&draft, plan->stitches_lbr, err) &&
           add_event(plan, draft.name ?: name, text, &draft, err) &&
           (strcmp(spelling.name, EVENT_OFFCPU) != 0 || complete_offcpu(plan, &draft, err));
}

/* Splits off a list's first item as strsep does, but skips commas between slashes or braces. */
static const char *take_item(char **list)
{
    char *text = *list;
    size_t length = *text == '{' ? strcspn(text, "}") : 0;
    for (bool in_terms = false; text[length] && (in_terms || text[length] != ','); length++)
        in_terms ^= text[length] == '/';
    *list = text[length] ? text + length + 1 : NULL;
    text[length] = '\0';
    return text;
}

/* Parses {EVENT,EVENT...}[:MODIFIERS]. Every member is sampled, as in perf, so a group differs from
 * a list only in that its modifiers apply to all the members. */
static bool parse_group(const char *group, const struct event_defaults *defaults, struct plan *plan,
                        struct error *err)
{
    AUTO_FREE char *copy = string_copy(group);
    char *text = copy, *members = strsep(&text, "}") + 1;
    if (!text || (*text && *text != ':') || strchr(members, '{'))
        return error_set(err, ERROR_USAGE, "write a group as {EVENT,EVENT...}[:MODIFIERS]");
    while (members)
        if (!parse_event(take_item(&members), text + (*text == ':'), defaults, plan, err))
            return false;
    return true;
}

bool event_spec_parse(const char *text, const struct event_defaults *defaults, struct plan *plan,
                      struct error *err)
{
    AUTO_FREE char *copy = string_copy(text);
    for (char *list = copy; list;) {
        const char *item = take_item(&list);
        bool is_valid = *item == '{' ? parse_group(item, defaults, plan, err)
                                     : parse_event(item, "", defaults, plan, err);
        if (!is_valid)
            return *item && error_wrap(err, "%s", item);
    }
    return true;
}

bool event_spec_complete(const struct event_defaults *defaults, struct plan *plan,
                         struct error *err)
{
    /* The kernel reads the LBR only in the interrupt of a hardware counter. */
    const char *fallback = defaults->method == WIRE_METHOD_LBR ? "cycles" : "cpu-clock";
    if (plan->events.count == 0 && !event_spec_parse(fallback, defaults, plan, err))
        return false;
    bool has_lbr = false;
    ARRAY_EACH (event, plan->events)
        has_lbr |= event->method == WIRE_METHOD_LBR;
    return has_lbr || !plan->stitches_lbr ||
           error_set(err, ERROR_USAGE, "--stitch-lbr needs an event with --call-graph lbr");
}
