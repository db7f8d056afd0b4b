/* The files are described in the kernel's Documentation/ABI, as sysfs-bus-event_source-devices. */
#include "agent/perf/pmu.h"

#include "shared/base/files.h"
#include "shared/base/text.h"

bool pmu_read_type(const char *root, const char *pmu, uint32_t *type)
{
    AUTO_FREE char *text = file_read_line("%s/%s/type", root, pmu);
    if (text)
        *type = (uint32_t)strtoul(text, NULL, 10);
    return text != NULL;
}

char *pmu_read_alias(const char *root, const char *pmu, const char *name)
{
    /* Files with a dot hold an event's unit and scale. */
    return *name && !strchr(name, '.') ? file_read_line("%s/%s/events/%s", root, pmu, name) : NULL;
}

char *pmu_find_alias(const char *root, const char *name)
{
    AUTO_CLOSEDIR dir = opendir(root);
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        AUTO_FREE char *terms = pmu_read_alias(root, entry->d_name, name);
        if (terms)
            return string_copy(entry->d_name);
    }
    return NULL;
}

static __u64 *config_word(struct perf_event_attr *attr, const char *name)
{
    return strcmp(name, "config") == 0    ? &attr->config
           : strcmp(name, "config1") == 0 ? &attr->config1
           : strcmp(name, "config2") == 0 ? &attr->config2
                                          : NULL;
}

/* A format reads like "config:0-7,32-35"; the value's lowest bits go first. */
bool pmu_set_field(const char *root, const char *pmu, const char *field, uint64_t value,
                   struct perf_event_attr *attr, struct error *err)
{
    AUTO_FREE char *format = config_word(attr, field)
                                 ? string_format("%s:0-63", field)
                                 : file_read_line("%s/%s/format/%s", root, pmu, field);
    char *ranges = format;
    __u64 *word = format ? config_word(attr, strsep(&ranges, ":")) : NULL;
    if (!word)
        return error_set(err, ERROR_USAGE,
                         "unknown term '%s'; see the folders format and events in %s/%s", field,
                         root, pmu);
    unsigned width = 0;
    for (char *range; (range = strsep(&ranges, ","));) {
        unsigned long first = strtoul(range, &range, 10);
        unsigned long last = *range == '-' ? strtoul(range + 1, NULL, 10) : first;
        for (unsigned long bit = first; bit <= MIN(last, 63); bit++, width++, value >>= 1)
            *word = (*word & ~(UINT64_C(1) << bit)) | (value & 1) << bit;
    }
    return value == 0 ||
           error_set(err, ERROR_USAGE, "the value of '%s' must fit in %u bits", field, width);
}

/* On a hybrid processor the kernel itself finds each CPU's PMU for a plain generic event. */
char *pmu_read_cpus(const char *root, const struct perf_event_attr *attr)
{
    bool is_generic = attr->type == PERF_TYPE_HARDWARE || attr->type == PERF_TYPE_HW_CACHE;
    uint32_t wanted = is_generic ? (uint32_t)(attr->config >> 32) : attr->type, type;
    AUTO_CLOSEDIR dir = wanted >= PERF_TYPE_RAW ? opendir(root) : NULL;
    for (const struct dirent *entry; dir && (entry = readdir(dir));)
        if (pmu_read_type(root, entry->d_name, &type) && type == wanted)
            return file_read_line("%s/%s/cpus", root, entry->d_name);
    return NULL;
}

uint32_t pmu_lbr_depth(const char *root)
{
    AUTO_FREE char *text = file_read_line("%s/cpu/caps/branches", root)
                               ?: file_read_line("%s/cpu_core/caps/branches", root);
    return text ? (uint32_t)strtoul(text, NULL, 10) : 0;
}
