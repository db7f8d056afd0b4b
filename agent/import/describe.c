#include "agent/import/describe.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/utsname.h>

#include "agent/perf/event_catalog.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"
#include "shared/wire/arch.h"

/* The most by which the clock of perf's records may differ from CLOCK_MONOTONIC_RAW. */
#define CLOCK_SLACK_NS (2 * NS_PER_S)

/* Guesses the architecture from the sampled registers. A truncated recording does not name it. */
static const char *guess_arch(const struct header *header)
{
    static const struct {
        uint64_t registers, ignored;
        const struct arch *arch;
    } masks[] = {
        {0xff01ff, 0xfe00, &arch_x86_64}, /* The flags and segment registers are optional. */
        {0x1ffffffff, UINT64_C(1) << 46, &arch_arm64},
        {1 << 30, 0, &arch_arm64},
    };
    ARRAY_EACH (event, header->events)
        for (size_t i = 0; i < COUNT_OF(masks); i++)
            if ((event->attr.sample_regs_user & ~masks[i].ignored) == masks[i].registers)
                return masks[i].arch->name;
    return "unknown";
}

void describe_host(const struct header *header, struct plan *plan)
{
    /* A host name that is too long is cut to a quarter of the limit, because the collector may
     * escape each byte as four. */
    const char *host = header->host ?: DESCRIBE_UNKNOWN_HOST;
    AUTO_FREE char *stored = text_copy_utf8(host, strlen(host));
    if (!plan->host)
        plan->host = strlen(stored) <= WIRE_MAX_HOST_BYTES
                         ? string_copy(host)
                         : string_copy_n(host, WIRE_MAX_HOST_BYTES / 4);
    /* A recording does not name its distribution, so that is known only if it was made here. */
    SCOPED(plan) here = {0};
    plan_describe_this_host(&here);
    bool is_from_here = strcmp(host, here.host) == 0 && header->release &&
                        strcmp(header->release, here.kernel) == 0;
    string_replace(&plan->distribution, is_from_here ? here.distribution : NULL);
    string_replace(&plan->arch, header->arch ?: guess_arch(header));
    string_replace(&plan->kernel, header->release);
    string_replace(&plan->cpu_model, header->cpu_model);
    plan->cpu_count = header->cpu_count;
}

static bool is_dummy(const struct perf_event_attr *attr)
{
    return attr->type == PERF_TYPE_SOFTWARE && attr->config == PERF_COUNT_SW_DUMMY;
}

bool describe_takes_samples(const struct perf_event_attr *attr)
{
    return attr->sample_period != 0 && !is_dummy(attr);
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

/* Builds a name for an event that the recording does not name. */
static char *name_from_attr(const struct perf_event_attr *attr)
{
    const char *scope = attr->exclude_user ? ":k" : "";
    if (attr->exclude_kernel)
        scope = ":u";
    uint64_t config = attr->config;
    /* On a hybrid processor, the upper 32 bits of a hardware event's config select the PMU. */
    const char *name =
        event_name_of(attr->type, attr->type == PERF_TYPE_HARDWARE ? (uint32_t)config : config);
    if (name || is_dummy(attr))
        return string_format("%s%s", name ?: "dummy", scope);
    if (attr->type == PERF_TYPE_TRACEPOINT)
        return string_format("tracepoint:%" PRIu64, config);
    if (attr->type == PERF_TYPE_RAW)
        return string_format("r%" PRIx64 "%s", config, scope);
    return string_format("type%u/config=0x%" PRIx64 "/%s", attr->type, config,
                         *scope ? scope + 1 : "");
}

/* Returns whether an option of an event, such as "period=9", says how to sample the event, as
 * opposed to which event to sample. */
static bool is_sampling_term(const char *term)
{
    static const char *const names[] = {"period",     "freq", "call-graph",   "stack-size",
                                        "max-stack",  "time", "overwrite",    "inherit",
                                        "no-inherit", "nr",   "no-overwrite", "branch_type"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *rest = text_after(term, names[i]);
        if (rest && (*rest == '\0' || *rest == '='))
            return true;
    }
    return false;
}

/* Removes the sampling terms: "cpu-clock/period=9/u" becomes "cpu-clock:u", as in a live run. */
static char *name_without_terms(const char *spelling)
{
    AUTO_FREE char *copy = string_copy(spelling);
    char *modifiers = copy;
    const char *base = strsep(&modifiers, "/");
    char *terms = strsep(&modifiers, "/");
    if (!modifiers)
        return string_copy(spelling);

    SCOPED_BUFFER kept = {0};
    while (terms) {
        const char *term = strsep(&terms, ",");
        if (*term && !is_sampling_term(term))
            buffer_printf(&kept, "%s%s", kept.size ? "," : "", term);
    }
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
        .lbr_depth = header->lbr_depth <= WIRE_MAX_BRANCHES ? header->lbr_depth : 0};
}

/* Returns whether the recording was made on this machine since it booted, and if so sets the
 * offset. User space cannot read perf's default clock, so we use CLOCK_MONOTONIC_RAW, which NTP
 * does not adjust either. */
static bool fits_this_boot(const struct header *header, uint64_t seen_ns, int64_t end_ns,
                           int64_t *offset_ns)
{
    const struct perf_event_attr *attr = &header->events.items[0].attr;
    clockid_t clock = attr->use_clockid ? attr->clockid : CLOCK_MONOTONIC_RAW;
    struct utsname system;
    if (!header->host || !header->release || uname(&system) != 0 ||
        strcmp(header->host, system.nodename) != 0 ||
        strcmp(header->release, system.release) != 0 ||
        clock_gettime(clock, &(struct timespec){0}) != 0)
        return false;
    *offset_ns = clock_read_ns(CLOCK_REALTIME) - clock_read_ns(clock);
    return end_ns >= *offset_ns && seen_ns <= (uint64_t)(end_ns - *offset_ns + CLOCK_SLACK_NS);
}

static uint64_t find_last_time(const struct recording *original)
{
    SCOPED(recording) recording = {0};
    struct error ignored;
    if (!recording_open(&recording, fcntl(original->input.fd, F_DUPFD_CLOEXEC, 0), &ignored))
        return 0;
    uint64_t last_ns = 0;
    for (struct cursor bytes; recording_next(&recording, &bytes);) {
        struct record record;
        if (header_parse_record(&recording.header, bytes, &record) &&
            (record.type == PERF_RECORD_SAMPLE || record.type == PERF_RECORD_EXIT) &&
            record.time_ns <= INT64_MAX)
            last_ns = MAX(last_ns, record.time_ns);
    }
    return last_ns;
}

int64_t describe_wall_offset_ns(const struct recording *recording, uint64_t seen_ns)
{
    const struct header *header = &recording->header;
    const struct perf_event_attr *attr = &header->events.items[0].attr;
    if (header->has_wall_offset)
        return header->wall_offset_ns;
    if (attr->use_clockid && attr->clockid == CLOCK_REALTIME)
        return 0;

    /* Archives and reproducible builds reset modification times to about 0. */
    int64_t end_ns = recording->written_ns, offset_ns;
    if (end_ns < 365 * INT64_C(86400) * NS_PER_S)
        end_ns = clock_read_ns(CLOCK_REALTIME);
    uint64_t last_ns = MAX(seen_ns, header->last_sample_ns);
    if (last_ns != 0 && fits_this_boot(header, last_ns, end_ns, &offset_ns))
        return offset_ns;
    if (recording->input.is_file && !header->last_sample_ns)
        last_ns = find_last_time(recording) ?: last_ns;
    return (int64_t)((uint64_t)end_ns - last_ns);
}
