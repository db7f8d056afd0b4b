#include "agent/perf/event_names.h"

#include <strings.h>

#include "shared/base/text.h"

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
    {EVENT_OFFCPU, SOFTWARE(CONTEXT_SWITCHES)},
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

/* Spellings in the order of the kernel's numbers. A longer one comes before its prefixes. */
static const char *const caches[] = {
    "L1-dcache l1-data l1-d l1d",
    "L1-icache l1-instruction l1-i l1i",
    "LLC L2",
    "dTLB d-tlb data-tlb",
    "iTLB i-tlb instruction-tlb",
    "branch bpu btb bpc",
    "node",
};
static const char *const operations[] = {"loads load read", "stores store write",
                                         "prefetches prefetch"};
static const char *const results[] = {"refs reference ops access", "misses miss"};

/* Skips a spelling and the dash after it, and returns its index, or -1. */
static int take_part(const char **text, const char *const *spellings, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (const char *word = spellings[i]; *word; word += strspn(word, " ")) {
            size_t length = strcspn(word, " ");
            if (strncasecmp(*text, word, length) == 0 && strchr("-", (*text)[length])) {
                *text += length + ((*text)[length] == '-');
                return (int)i;
            }
            word += length;
        }
    }
    return -1;
}

static bool find_cache_event(const char *name, struct perf_event_attr *attr)
{
    int cache = take_part(&name, caches, COUNT_OF(caches));
    int operation = take_part(&name, operations, COUNT_OF(operations));
    int result = take_part(&name, results, COUNT_OF(results));
    if (cache < 0 || *name)
        return false;
    attr->type = PERF_TYPE_HW_CACHE;
    attr->config = (unsigned)(cache | MAX(operation, 0) << 8 | MAX(result, 0) << 16);
    return true;
}

static bool find_raw_event(const char *name, struct perf_event_attr *attr)
{
    const char *digits = text_after(name, "r0x") ?: text_after(name, "r");
    size_t count = digits ? strspn(digits, "0123456789abcdefABCDEF") : 0;
    if (count == 0 || count > 16 || digits[count])
        return false;
    attr->type = PERF_TYPE_RAW;
    attr->config = strtoull(digits, NULL, 16);
    return true;
}

bool event_names_find(const char *name, struct perf_event_attr *attr)
{
    for (size_t i = 0; i < COUNT_OF(known_events); i++) {
        if (strcmp(known_events[i].name, name) == 0) {
            attr->type = known_events[i].type;
            attr->config = known_events[i].config;
            return true;
        }
    }
    return find_cache_event(name, attr) || find_raw_event(name, attr);
}

bool event_names_explain(const char *name, struct error *err)
{
    struct text_guess guess = {.word = name};
    for (size_t i = 0; i < COUNT_OF(known_events); i++)
        text_guess_consider(&guess, known_events[i].name);
    if (guess.best)
        return error_set(err, ERROR_USAGE, "unknown event '%s'; did you mean '%s'?", name,
                         guess.best);
    return error_set(err, ERROR_USAGE,
                     "unknown event '%s'; use one such as cpu-clock, offcpu, page-faults, cycles, "
                     "L1-dcache-load-misses, sched:sched_switch or cpu/event=0x3c/",
                     name);
}
