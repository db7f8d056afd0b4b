/* /proc/self/cgroup has the process's path in each hierarchy, and /proc/self/mountinfo says which
 * part of a hierarchy each mount shows. Both are relative to the process's cgroup namespace:
 *
 *     where                          path           mount's root   the cgroup's directory
 *     on a host                      /a/b           /              MOUNT/a/b
 *     in a container                 /a/b           /a/b           MOUNT
 *     in a namespace                 /              /              MOUNT
 *     there, with the host's mount   /              /../..         two unknown levels below MOUNT
 */
#include "shared/base/resources.h"

#include <glob.h>
#include <sched.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

#define NO_LIMIT UINT64_MAX
#define MAX_FILE_BYTES (16 * MIB)

/* Returns the limit that one cgroup's directory sets, or NO_LIMIT. */
typedef uint64_t limit_reader(const char *dir);

/* Returns the file's text, which is empty if it cannot be read. */
static char *read_text(const char *dir, const char *name)
{
    AUTO_FREE char *path = string_format("%s/%s", dir, name);
    SCOPED_BUFFER text = {0};
    struct error ignored;
    if (!file_read(path, MAX_FILE_BYTES, &text, &ignored))
        text.size = 0;
    return buffer_take_string(&text);
}

/* The kernel writes "max" or "-1" where there is no limit. */
static uint64_t parse_limit(const char *text)
{
    return text && *text >= '1' && *text <= '9' ? strtoull(text, NULL, 10) : NO_LIMIT;
}

static uint64_t read_limit(const char *dir, const char *name)
{
    AUTO_FREE char *text = read_text(dir, name);
    return parse_limit(text);
}

static uint64_t read_memory_limit(const char *dir)
{
    /* Above memory.high the kernel all but stops a cgroup's processes. */
    uint64_t version_2 = MIN(read_limit(dir, "memory.max"), read_limit(dir, "memory.high"));
    uint64_t version_1 = read_limit(dir, "memory.limit_in_bytes");
    if (version_1 == NO_LIMIT)
        return version_2;
    /* Version 1 also tells of the ancestors that the mount does not show. */
    static const char key[] = "hierarchical_memory_limit ";
    AUTO_FREE char *statistics = read_text(dir, "memory.stat");
    const char *line = strstr(statistics, key);
    return MIN(version_1, parse_limit(line ? line + strlen(key) : NULL));
}

static uint64_t read_cpu_limit(const char *dir)
{
    AUTO_FREE char *both = read_text(dir, "cpu.max");
    const char *space = strchr(both, ' ');
    uint64_t quota = space ? parse_limit(both) : read_limit(dir, "cpu.cfs_quota_us");
    uint64_t period = space ? parse_limit(space + 1) : read_limit(dir, "cpu.cfs_period_us");
    return quota == NO_LIMIT || period == NO_LIMIT ? NO_LIMIT : (quota + period - 1) / period;
}

static bool has_item(const char *list, const char *item, char separator)
{
    for (const char *at = list; (at = strstr(at, item)); at++)
        if ((at == list || at[-1] == separator) &&
            (!at[strlen(item)] || at[strlen(item)] == separator))
            return true;
    return false;
}

/* Returns the process's path in the hierarchy that has the controller, or NULL. The hierarchy of
 * version 2 has the controller "". */
static char *copy_own_path(const char *root, const char *controller)
{
    AUTO_FREE char *lines = read_text(root, "proc/self/cgroup");
    for (char *rest = lines; rest;) {
        char *line = strsep(&rest, "\n");
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (*controller ? has_item(controllers, controller, ',') : !*controllers))
            return string_copy(line);
    }
    return NULL;
}

/* Finds the directory that lists this process, among those that match the pattern. */
static char *search_own_dir(const char *pattern)
{
    AUTO_FREE char *pid = string_format("%d", getpid());
    char *dir = NULL;
    glob_t found = {0};
    glob(pattern, GLOB_ONLYDIR | GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; !dir && i < found.gl_pathc; i++) {
        AUTO_FREE char *pids = read_text(found.gl_pathv[i], "cgroup.procs");
        if (has_item(pids, pid, '\n'))
            dir = string_copy(found.gl_pathv[i]);
    }
    globfree(&found);
    return dir;
}

/* Returns the directory of the cgroup at `path`, or NULL if the mount does not show it. */
static char *locate(const char *mount_point, const char *mount_root, const char *path)
{
    const char *below = text_after(path, strcmp(mount_root, "/") == 0 ? "" : mount_root);
    if (below && (!*below || *below == '/'))
        return text_starts_with(below, "/..") ? NULL : string_format("%s%s", mount_point, below);
    if (!text_starts_with(mount_root, "/.."))
        return NULL;
    SCOPED_BUFFER pattern = {0};
    buffer_append_string(&pattern, mount_point);
    while ((mount_root = text_after(mount_root, "/..")))
        buffer_append_string(&pattern, "/*");
    buffer_append_string(&pattern, path);
    return search_own_dir(buffer_string(&pattern));
}

/* Undoes mountinfo's octal escapes in place. systemd's names often have a backslash. */
static char *unescape(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        bool is_escape = *in == '\\' && strspn(in + 1, "01234567") >= 3;
        *out++ = (char)(is_escape ? (in[1] - '0') << 6 | (in[2] - '0') << 3 | (in[3] - '0') : *in);
        in += is_escape ? 3 : 0;
    }
    *out = '\0';
    return text;
}

/* Returns the lowest limit of the process's cgroup and its ancestors under one line of mountinfo:
 * ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE CONTROLLERS */
static uint64_t limit_under_mount(const char *root, char *line, const char *controller,
                                  limit_reader *reader)
{
    bool is_version_2 = strstr(line, " - cgroup2 ");
    if (!is_version_2 &&
        !(strstr(line, " - cgroup ") && has_item(strrchr(line, ' ') + 1, controller, ',')))
        return NO_LIMIT;
    char *fields[5];
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        fields[i] = strsep(&line, " ");
    AUTO_FREE char *path = copy_own_path(root, is_version_2 ? "" : controller);
    if (!line || !path)
        return NO_LIMIT;
    AUTO_FREE char *mount_point = string_format("%s%s", root, unescape(fields[4]));
    AUTO_FREE char *dir = locate(mount_point, unescape(fields[3]), path);
    uint64_t limit = NO_LIMIT;
    for (char *end = dir ? dir + strlen(dir) : NULL; end && end >= dir + strlen(mount_point);
         end = strrchr(dir, '/')) {
        *end = '\0';
        limit = MIN(limit, reader(dir));
    }
    return limit;
}

static uint64_t cgroup_limit(const char *root, const char *controller, limit_reader *reader)
{
    AUTO_FREE char *mounts = read_text(root, "proc/self/mountinfo");
    uint64_t limit = NO_LIMIT;
    for (char *rest = mounts; rest;) {
        uint64_t own = limit_under_mount(root, strsep(&rest, "\n"), controller, reader);
        limit = MIN(limit, own);
    }
    return limit;
}

uint64_t resources_memory_bytes(const char *root)
{
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t limit = cgroup_limit(root, "memory", read_memory_limit);
    return MIN(machine, limit);
}

unsigned resources_cpu_count(const char *root)
{
    cpu_set_t cpus;
    long count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus)
                                                               : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t limit = cgroup_limit(root, "cpu", read_cpu_limit);
    return (unsigned)MIN((uint64_t)MAX(count, 1), limit);
}
