/* Each part of a path is judged by itself, since the parts above it cannot be relied on: runtimes
 * can be given any parent, they nest, and a cgroup namespace shows ".." in place of their names.
 * Where they nest, the innermost wins. */
#include "agent/process/cgroup.h"

#include "agent/process/pods.h"
#include "shared/base/text.h"

#define HEX_DIGITS "0123456789abcdef"

enum {
    CONTAINER_ID_LENGTH = 64,
    POD_UID_LENGTH = 36,
    STATIC_POD_UID_LENGTH = 32, /* A hash of its manifest, without dashes. */
};

/* "ID", "RUNTIME-ID", "RUNTIME-ID.scope" or "SLICE:RUNTIME:ID". The conmon of CRI-O and podman is
 * named after the container that it watches from outside. */
static char *container_of(const char *part)
{
    const char *lxc_name = text_after(part, "lxc.payload.");
    if (lxc_name)
        return string_copy(lxc_name);
    size_t length = strlen(part) - (text_ends_with(part, ".scope") ? strlen(".scope") : 0);
    if (length < CONTAINER_ID_LENGTH || strstr(part, "-conmon-"))
        return NULL;
    const char *id = part + length - CONTAINER_ID_LENGTH;
    bool is_id = strspn(id, HEX_DIGITS) == CONTAINER_ID_LENGTH &&
                 (id == part || id[-1] == '-' || id[-1] == ':');
    return is_id ? string_copy_n(id, CONTAINER_ID_LENGTH) : NULL;
}

/* "podUID", or with the systemd driver "kubepods-QOS-podUID.slice" with _ for each dash. */
static char *pod_uid_of(const char *part)
{
    const char *in_slice = strstr(part, "kubepods") ? strstr(part, "-pod") : NULL;
    const char *start = text_after(in_slice ? in_slice + 1 : part, "pod");
    size_t length = start ? strspn(start, HEX_DIGITS "-_") : 0;
    if (length != POD_UID_LENGTH && length != STATIC_POD_UID_LENGTH)
        return NULL;
    char *uid = string_copy_n(start, length);
    for (char *at = uid; (at = strchr(at, '_'));)
        *at = '-';
    return uid;
}

/* The kinds of unit that run processes. systemd puts _ before a name that the kernel could take for
 * a controller's file. Escapes such as \x2d are part of the name by which systemctl knows it. */
static const char *unit_of(const char *part)
{
    static const char *const kinds[] = {".service", ".scope", ".socket", ".mount", ".swap"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (text_ends_with(part, kinds[i]))
            return part + (*part == '_');
    return NULL;
}

void cgroup_identify(const char *path, const char *pod_logs_dir, struct workload *out)
{
    workload_deinit(out);
    AUTO_FREE char *parts = string_copy(path);
    for (char *rest = parts, *part; (part = strsep(&rest, "/"));) {
        AUTO_FREE char *pod_uid = pod_uid_of(part);
        AUTO_FREE char *container = container_of(part);
        if (pod_uid) {
            workload_deinit(out); /* What lies above is the node, or its runtime. */
            pods_identify(pod_logs_dir, pod_uid, out);
        }
        if (container)
            string_replace(&out->container, container);
        else if (!out->pod && unit_of(part))
            string_replace(&out->service, unit_of(part));
    }
}

static bool is_in_container(const char *path)
{
    AUTO_FREE char *parts = string_copy(path);
    for (char *rest = parts, *part; (part = strsep(&rest, "/"));) {
        AUTO_FREE char *container = container_of(part);
        if (container)
            return true;
    }
    return false;
}

/* With cgroup v1 a process is in the root of the hierarchies that nobody uses, and a runtime may
 * leave a container in its own service in those that it does not manage. */
static size_t rank_of(const char *controllers, const char *path)
{
    static const char *const rising[] = {"cpu,cpuacct", "cpu", "perf_event", "name=systemd", ""};
    if (strcmp(path, "/") == 0)
        return 0;
    size_t rank = 1;
    for (size_t i = 0; i < COUNT_OF(rising); i++)
        if (strcmp(controllers, rising[i]) == 0)
            rank = i + 2;
    return is_in_container(path) ? rank + COUNT_OF(rising) + 1 : rank;
}

/* Lines read "NUMBER:CONTROLLERS:PATH", one for each hierarchy. */
char *cgroup_choose(char *text)
{
    const char *best = NULL;
    size_t best_rank = 0;
    for (char *path; (path = strsep(&text, "\n"));) {
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (!path)
            continue;
        if (text_ends_with(path, " (deleted)"))
            *strrchr(path, ' ') = '\0';
        size_t rank = rank_of(controllers, path);
        if (!best || rank > best_rank) {
            best = path;
            best_rank = rank;
        }
    }
    return best ? string_copy(best) : NULL;
}
