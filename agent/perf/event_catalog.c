#include "agent/perf/event_catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <mntent.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

#define SOFTWARE(config) PERF_TYPE_SOFTWARE, PERF_COUNT_SW_##config
#define HARDWARE(config) PERF_TYPE_HARDWARE, PERF_COUNT_HW_##config

/* If an event has several names, its usual name comes first. */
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

/* A cache event is written CACHE-OPERATION-RESULT. Each entry below lists the accepted spellings of
 * one part, and its index is the kernel's number for that part. A spelling must come before any
 * other spelling that is a prefix of it. */
static const char *const caches[] = {"L1-dcache l1-data l1-d l1d",
                                     "L1-icache l1-instruction l1-i l1i",
                                     "LLC L2",
                                     "dTLB d-tlb data-tlb",
                                     "iTLB i-tlb instruction-tlb",
                                     "branch bpu btb bpc",
                                     "node"};
static const char *const operations[] = {"loads load read", "stores store write",
                                         "prefetches prefetch"};
static const char *const results[] = {"refs reference ops access", "misses miss"};

/* If *text starts with one of the spellings, moves *text past it and any dash, and returns the
 * index of its entry. Otherwise returns -1. */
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

bool event_name_find(const char *name, struct perf_event_attr *attr)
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

const char *event_name_of(uint32_t type, uint64_t config)
{
    for (size_t i = 0; i < COUNT_OF(known_events); i++)
        if (known_events[i].type == type && known_events[i].config == config)
            return known_events[i].name;
    return NULL;
}

bool event_name_explain(const char *name, struct error *err)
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

/* Linux describes the PMUs' files in Documentation/ABI, under sysfs-bus-event_source-devices. */

bool pmu_read_type(const char *root, const char *pmu, uint32_t *type)
{
    AUTO_FREE char *text = file_read_line("%s/%s/type", root, pmu);
    if (text)
        *type = (uint32_t)strtoul(text, NULL, 10);
    return text != NULL;
}

char *pmu_read_alias(const char *root, const char *pmu, const char *name)
{
    /* Files with a dot in their name are not events. They hold an event's unit or scale. */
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
    if (strcmp(name, "config") == 0)
        return &attr->config;
    if (strcmp(name, "config1") == 0)
        return &attr->config1;
    return strcmp(name, "config2") == 0 ? &attr->config2 : NULL;
}

/* A field's format looks like "config:0-7,32-35". The value's lowest bits fill the first range. */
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

/* A generic event that names no PMU can run on any CPU, even on a hybrid processor, because the
 * kernel then picks each CPU's PMU itself. */
char *pmu_read_cpus(const char *root, const struct perf_event_attr *attr)
{
    bool is_generic = attr->type == PERF_TYPE_HARDWARE || attr->type == PERF_TYPE_HW_CACHE;
    uint32_t wanted = is_generic ? (uint32_t)(attr->config >> 32) : attr->type;
    uint32_t type;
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

static int open_dir(int parent_fd, const char *path)
{
    return openat(parent_fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* Opens the events directory of a mounted tracefs. errno is ENOENT if tracefs is not mounted. */
static int open_mounted_events(void)
{
    AUTO_FCLOSE mounts = fopen("/proc/self/mounts", "re");
    int cause = ENOENT;
    for (const struct mntent *mount; mounts && (mount = getmntent(mounts));) {
        if (strcmp(mount->mnt_type, "tracefs") != 0)
            continue;
        AUTO_FREE char *path = string_format("%s/events", mount->mnt_dir);
        int fd = open_dir(AT_FDCWD, path);
        if (fd >= 0)
            return fd;
        cause = errno;
    }
    errno = cause;
    return -1;
}

/* Opens the events directory of a new tracefs mount, which is attached to no directory and
 * disappears when the descriptor is closed. glibc has wrappers for these calls only from 2.36. */
static int open_private_events(void)
{
    AUTO_CLOSE context = (int)syscall(SYS_fsopen, "tracefs", FSOPEN_CLOEXEC);
    if (context < 0 || syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) != 0)
        return -1;
    AUTO_CLOSE root = (int)syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, MOUNT_ATTR_RDONLY);
    return root < 0 ? -1 : open_dir(root, "events");
}

static const char tracefs_denied[] = "permission denied: tracepoints are listed in tracefs, and "
                                     "reading that needs root or CAP_DAC_READ_SEARCH";

static int open_events(struct error *err)
{
    int fd = open_mounted_events();
    bool is_mounted = fd >= 0 || errno != ENOENT;
    if (fd < 0)
        fd = open_private_events();
    if (fd < 0 && is_mounted)
        error_set(err, ERROR_SYSTEM, tracefs_denied);
    else if (fd < 0 && errno == ENODEV)
        error_set(err, ERROR_SYSTEM,
                  "this kernel has no tracepoints (CONFIG_EVENT_TRACING); use a software event "
                  "such as context-switches or page-faults");
    else if (fd < 0)
        error_set(err, ERROR_SYSTEM,
                  "tracepoints need tracefs, which is not mounted; as root, run: mount -t tracefs "
                  "tracefs /sys/kernel/tracing; give a container the host's, with -v "
                  "/sys/kernel/tracing:/sys/kernel/tracing:ro or a hostPath volume");
    return fd;
}

/* Returns the subdirectory of path that is most similar to name, or NULL. The caller frees it. */
static char *nearest_entry(int events_fd, const char *path, const char *name)
{
    int fd = open_dir(events_fd, path);
    AUTO_CLOSEDIR dir = fd < 0 ? NULL : fdopendir(fd);
    struct text_guess guess = {.word = name};
    char *nearest = NULL, *longer = NULL;
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        if (entry->d_type != DT_DIR || entry->d_name[0] == '.')
            continue;
        text_guess_consider(&guess, entry->d_name);
        if (guess.best == entry->d_name) {
            string_replace(&nearest, entry->d_name);
            guess.best = nearest;
        }
        if (*name && text_ends_with(entry->d_name, name))
            string_replace(&longer, entry->d_name);
    }
    if (nearest)
        free(longer);
    return nearest ?: longer;
}

static bool explain_unknown_tracepoint(int events_fd, const char *subsystem, const char *name,
                                       struct error *err)
{
    AUTO_FREE char *near_subsystem = nearest_entry(events_fd, ".", subsystem);
    AUTO_FREE char *near_name =
        near_subsystem ? nearest_entry(events_fd, near_subsystem, name) : NULL;
    if (near_name)
        return error_set(err, ERROR_USAGE, "unknown tracepoint; did you mean '%s:%s'?",
                         near_subsystem, near_name);
    return error_set(err, ERROR_USAGE,
                     "unknown tracepoint; 'perf list tracepoint' or the file available_events in "
                     "tracefs lists this kernel's");
}

bool tracepoint_find(const char *subsystem, const char *name, __u64 *id, struct error *err)
{
    AUTO_CLOSE events_fd = open_events(err);
    if (events_fd < 0)
        return false;
    AUTO_FREE char *path = string_format("%s/%s/id", subsystem, name);
    AUTO_CLOSE fd = openat(events_fd, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES ? error_set(err, ERROR_SYSTEM, tracefs_denied)
                               : explain_unknown_tracepoint(events_fd, subsystem, name, err);
    char text[32] = "";
    if (read(fd, text, sizeof text - 1) <= 0)
        return error_errno(err, "reading %s in tracefs", path);
    *id = strtoull(text, NULL, 10);
    return true;
}

/* A field's line looks like "field:TYPE NAME; offset:N; size:N; ...", with a tab after each ';'. */
bool tracepoint_find_field(const char *path, const char *name, struct raw_field *field,
                           struct error *err)
{
    AUTO_CLOSE events_fd = open_events(err);
    if (events_fd < 0)
        return false;
    AUTO_FREE char *format_path = string_format("%s/format", path);
    AUTO_CLOSE fd = openat(events_fd, format_path, O_RDONLY | O_CLOEXEC);
    char text[4096] = "";
    if (fd < 0 || read(fd, text, sizeof text - 1) <= 0)
        return error_errno(err, "reading %s in tracefs", format_path);
    AUTO_FREE char *label = string_format(" %s;\toffset:", name);
    const char *line = strstr(text, label);
    if (!line || sscanf(line + strlen(label), "%u; size:%u", &field->offset, &field->size) != 2)
        *field = (struct raw_field){0};
    return field->size == 4 || field->size == 8 ||
           error_set(err, ERROR_SYSTEM, "the tracepoint %s has no number named %s", path, name);
}
