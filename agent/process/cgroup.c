/* Each component of a cgroup path is examined on its own, because its parents are not reliable: a
 * container runtime can be given any parent, runtimes can be nested, and a cgroup namespace shows
 * ".." instead of the parents' names. If containers are nested, the innermost one is reported. */
#include "agent/process/cgroup.h"

#include <unistd.h>

#include "agent/process/procfs.h"
#include "shared/base/text.h"

#define HEX_DIGITS "0123456789abcdef"

enum {
    CONTAINER_ID_LENGTH = 64,
    POD_UID_LENGTH = 36,
    STATIC_POD_UID_LENGTH = 32, /* A static pod's uid is a hash, without dashes. */
};

/* Returns the container id in a path component, or NULL. The forms are "ID", "RUNTIME-ID",
 * "RUNTIME-ID.scope" and "SLICE:RUNTIME:ID". The conmon process of CRI-O and podman is excluded: it
 * has the container's id in its name, but runs outside the container. */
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

/* Returns the pod uid in a path component, or NULL. The form is "podUID", or with the systemd
 * driver "kubepods-QOS-podUID.slice" with an underscore for each dash. */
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

/* Returns the systemd unit in a path component, or NULL. Only units that run processes count.
 * systemd puts an underscore before a name that could clash with a controller's file, and this
 * function removes it. Escapes such as \x2d are kept, because systemctl shows them too. */
static const char *unit_of(const char *part)
{
    static const char *const kinds[] = {".service", ".scope", ".socket", ".mount", ".swap"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (text_ends_with(part, kinds[i]))
            return part + (*part == '_');
    return NULL;
}

void cgroup_identify(const struct node *node, uint32_t tid, const char *path, struct workload *out)
{
    workload_deinit(out);
    /* An agent in a pod has a cgroup namespace, in which its own path names nothing. */
    bool is_own_root = strcmp(path, "/") == 0 && tid == (uint32_t)getpid();
    AUTO_FREE char *own_pod_uid = is_own_root ? pods_find_uid(node, tid) : NULL;
    if (own_pod_uid)
        pods_identify(node, own_pod_uid, out);
    AUTO_FREE char *parts = string_copy(path);
    for (char *rest = parts, *part; (part = strsep(&rest, "/"));) {
        AUTO_FREE char *pod_uid = pod_uid_of(part);
        AUTO_FREE char *container = container_of(part);
        if (pod_uid) {
            /* The path components before a pod's describe only the node or its container
             * runtime. */
            workload_deinit(out);
            pods_identify(node, pod_uid, out);
        }
        if (container)
            string_replace(&out->container, container);
        else if (!out->pod && unit_of(part))
            string_replace(&out->service, unit_of(part));
    }
    pods_complete(node, tid, out);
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

/* Returns a rank that is higher for a more informative hierarchy. With cgroup v1, a process is in
 * the root of every unused hierarchy, so the root ranks lowest. A path that names a container ranks
 * highest, because in hierarchies that a runtime does not manage, the container may stay in the
 * runtime's own service. */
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

/* The text has a line "NUMBER:CONTROLLERS:PATH" for each hierarchy. */
char *cgroup_choose(char *text)
{
    const char *best = NULL;
    size_t best_rank = 0;
    for (char *path; (path = strsep(&text, "\n"));) {
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (!path)
            continue;
        procfs_remove_deleted_mark(path);
        size_t rank = rank_of(controllers, path);
        if (!best || rank > best_rank) {
            best = path;
            best_rank = rank;
        }
    }
    return best ? string_copy(best) : NULL;
}
