#include "agent/import/describe.h"

#include <inttypes.h>

#include "shared/base/text.h"
#include "shared/wire/arch.h"

#define BIT(number) (UINT64_C(1) << (number))

/* Without its last sections a recording does not name its architecture, but the registers that
 * perf asks for tell. */
static const char *guess_arch(const struct header *header)
{
    static const struct {
        uint64_t registers, ignored;
        const struct arch *arch;
    } habits[] = {
        {0xff01ff, 0xfe00, &arch_x86_64}, /* Flags and segments are optional. */
        {0x1ffffffff, BIT(46), &arch_arm64},
        {BIT(30), 0, &arch_arm64},
    };
    ARRAY_EACH (event, header->events)
        for (size_t i = 0; i < COUNT_OF(habits); i++)
            if ((event->attr.sample_regs_user & ~habits[i].ignored) == habits[i].registers)
                return habits[i].arch->name;
    return "unknown";
}

void describe_host(const struct header *header, struct plan *plan)
{
    /* The collector may write a byte as four. */
    const char *host = header->host ?: "unknown";
    AUTO_FREE char *stored = text_copy_utf8(host, strlen(host));
    if (!plan->host)
        plan->host = strlen(stored) <= WIRE_MAX_HOST_BYTES
                         ? string_copy(host)
                         : string_copy_n(host, WIRE_MAX_HOST_BYTES / 4);
    string_replace(&plan->arch, header->arch ?: guess_arch(header));
    string_replace(&plan->kernel, header->release);
    string_replace(&plan->cpu_model, header->cpu_model);
    plan->cpu_count = header->cpu_count;
}

bool describe_takes_samples(const struct perf_event_attr *attr)
{
    return attr->sample_period != 0 &&
           !(attr->type == PERF_TYPE_SOFTWARE && attr->config == PERF_COUNT_SW_DUMMY);
}

static enum wire_method method_of(const struct perf_event_attr *attr)
{
    uint64_t fields = attr->sample_type;
    if ((fields & PERF_SAMPLE_BRANCH_STACK) &&
        (attr->branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK))
        return WIRE_METHOD_LBR;
    if ((fields & PERF_SAMPLE_REGS_USER) && (fields & PERF_SAMPLE_STACK_USER))
        return WIRE_METHOD_DWARF;
    return fields & PERF_SAMPLE_CALLCHAIN ? WIRE_METHOD_FP : WIRE_METHOD_NONE;
}

static char *name_from_attr(const struct perf_event_attr *attr)
{
    static const char *const hardware[] = {
        "cycles",
        "instructions",
        "cache-references",
        "cache-misses",
        "branches",
        "branch-misses",
        "bus-cycles",
        "stalled-cycles-frontend",
        "stalled-cycles-backend",
        "ref-cycles",
    };
    static const char *const software[] = {
        "cpu-clock",    "task-clock",   "page-faults",      "context-switches", "cpu-migrations",
        "minor-faults", "major-faults", "alignment-faults", "emulation-faults", "dummy",
    };
    const char *scope = attr->exclude_kernel ? ":u" : attr->exclude_user ? ":k" : "";
    uint64_t config = attr->config;
    /* On a hybrid CPU the upper half of a hardware event's config names the PMU. */
    if (attr->type == PERF_TYPE_HARDWARE && (uint32_t)config < COUNT_OF(hardware))
        return string_format("%s%s", hardware[(uint32_t)config], scope);
    if (attr->type == PERF_TYPE_SOFTWARE && config < COUNT_OF(software))
        return string_format("%s%s", software[config], scope);
    if (attr->type == PERF_TYPE_TRACEPOINT)
        return string_format("tracepoint:%" PRIu64, config);
    if (attr->type == PERF_TYPE_RAW)
        return string_format("r%" PRIx64 "%s", config, scope);
    return string_format("type%u/config=0x%" PRIx64 "/%s", attr->type, config, scope + !!*scope);
}

/* Whether a term says how to sample, as opposed to what. */
static bool is_sampling_term(const char *term)
{
    static const char *const names[] = {
        "period",    "freq",    "call-graph", "stack-size", "max-stack",    "time",
        "overwrite", "inherit", "no-inherit", "nr",         "no-overwrite", "branch_type",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *rest = text_after(term, names[i]);
        if (rest && (*rest == '\0' || *rest == '='))
            return true;
    }
    return false;
}

/* "cpu-clock/period=9/u" is stored as "cpu-clock:u", as it is when sampled live. */
static char *name_without_terms(const char *spelling)
{
    AUTO_FREE char *copy = string_copy(spelling);
    char *modifiers = copy;
    const char *base = strsep(&modifiers, "/");
    char *terms = strsep(&modifiers, "/");
    if (!modifiers)
        return string_copy(spelling);

    SCOPED_BUFFER kept = {0};
    for (const char *term; (term = strsep(&terms, ","));)
        if (*term && !is_sampling_term(term))
            buffer_printf(&kept, "%s%s", kept.size ? "," : "", term);
    if (kept.size > 0)
        return string_format("%s/%s/%s", base, buffer_string(&kept), modifiers);
    return string_format("%s%s%s", base, *modifiers && *modifiers != ':' ? ":" : "", modifiers);
}

struct plan_event describe_event(const struct header *header, size_t index)
{
    const struct header_event *event = &header->events.items[index];
    return (struct plan_event){
        .name = event->name ? name_without_terms(event->name) : name_from_attr(&event->attr),
        .method = method_of(&event->attr),
        .attr = event->attr,
        .lbr_depth = header->lbr_depth <= WIRE_MAX_BRANCHES ? header->lbr_depth : 0,
    };
}
