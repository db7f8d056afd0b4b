#include "agent/model/plan.h"

#include <sys/utsname.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

/* Returns the CPU's model name, or NULL. arm64 reports only a part number. */
static char *read_cpu_model(void)
{
    AUTO_FCLOSE file = fopen("/proc/cpuinfo", "re");
    char line[256];
    while (file && fgets(line, sizeof line, file)) {
        char *colon = strchr(line, ':');
        if (colon && text_starts_with(line, "model name"))
            return string_copy(text_trim(colon + 1));
        if (colon && text_starts_with(line, "CPU part"))
            return string_format("part %s", text_trim(colon + 1));
    }
    return NULL;
}

/* Returns the ID in os-release, such as "debian", or NULL. The root of process 1 is tried first,
 * because an agent in a container has the os-release of its own image. */
static char *read_distribution(void)
{
    static const char *const paths[] = {"/proc/1/root/etc/os-release", "/etc/os-release",
                                        "/usr/lib/os-release"};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        AUTO_FCLOSE file = fopen(paths[i], "re");
        char line[256];
        while (file && fgets(line, sizeof line, file)) {
            const char *id = text_after(line, "ID=");
            if (!id)
                continue;
            id += strspn(id, "\"'");
            return string_copy_n(id, strcspn(id, "\"' \r\n"));
        }
    }
    return NULL;
}

void plan_describe_this_host(struct plan *plan)
{
    struct utsname system;
    uname(&system);
    if (!plan->host)
        plan->host = string_copy(*system.nodename ? system.nodename : "localhost");
    plan->arch = string_copy(system.machine);
    plan->kernel = string_copy(system.release);
    plan->cpu_model = read_cpu_model();
    plan->distribution = read_distribution();
    plan->cpu_count = (unsigned)sysconf(_SC_NPROCESSORS_ONLN);
}

void plan_deinit(struct plan *plan)
{
    free(plan->host);
    free(plan->arch);
    free(plan->kernel);
    free(plan->cpu_model);
    free(plan->target_cgroup);
    free(plan->distribution);
    labels_deinit(&plan->labels);
    ARRAY_EACH (event, plan->events)
        free(event->name);
    ARRAY_FREE(plan->events);
}

/* The flags of a perf_event_attr follow read_format, lowest bit first. */
#define FLAGS_OFFSET (offsetof(struct perf_event_attr, read_format) + sizeof(uint64_t))

bool attr_has_flag(const struct perf_event_attr *attr, enum attr_flag flag)
{
    return ((const uint8_t *)attr)[FLAGS_OFFSET + flag / 8] >> flag % 8 & 1;
}

void attr_set_flag(struct perf_event_attr *attr, enum attr_flag flag, bool is_set)
{
    uint8_t *byte = (uint8_t *)attr + FLAGS_OFFSET + flag / 8;
    *byte = (uint8_t)((*byte & ~(1U << flag % 8)) | (unsigned)is_set << flag % 8);
}

bool plan_defers_chains(const struct plan *plan)
{
    for (size_t i = 0; i < plan->events.count; i++)
        if (attr_has_flag(&plan->events.items[i].attr, ATTR_DEFER_CALLCHAIN))
            return true;
    return false;
}

bool event_is_clock(const struct perf_event_attr *attr)
{
    return attr->type == PERF_TYPE_SOFTWARE &&
           (attr->config == PERF_COUNT_SW_CPU_CLOCK || attr->config == PERF_COUNT_SW_TASK_CLOCK);
}
