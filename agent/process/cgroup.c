/* Each component of a cgroup path is examined on its own, because its parents are not reliable: a
 * container runtime can be given any parent, runtimes can be nested, and a cgroup namespace shows
 * ".." instead of the parents' names. If containers are nested, the innermost one is reported. */
#include "agent/process/cgroup.h"

#include "agent/process/procfs.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

#define HEX_DIGITS "0123456789abcdef"
/* Kubernetes generates suffixes without vowels, so real words are seldom mistaken for them. */
#define GENERATED "bcdfghjklmnpqrstvwxz2456789"
#define TEMPLATE_HASH "456789bcdf" /* How Kubernetes spells the digits of a 32-bit hash. */
#define DIGITS "0123456789"

enum {
    CONTAINER_ID_LENGTH = 64,
    POD_UID_LENGTH = 36,
    STATIC_POD_UID_LENGTH = 32, /* A static pod's uid is a hash, without dashes. */
    RANDOM_LENGTH = 5,
    LONGEST_GENERATED_NAME = 63,
    LONGEST_HASH = 10,
    SHORTEST_WHOLE_HASH = 6,
    SCHEDULE_LENGTH = 8, /* A CronJob's suffix is the number of minutes since 1970. */
};

/* Removes a final "-WORD" from name if WORD has this alphabet and length. Returns whether it
 * did. */
static bool cut_last_word(char *name, const char *alphabet, size_t shortest, size_t longest)
{
    char *dash = strrchr(name, '-');
    if (!dash || dash == name)
        return false;
    size_t length = strspn(dash + 1, alphabet);
    if (dash[1 + length] || length < shortest || length > longest)
        return false;
    *dash = '\0';
    return true;
}

/* The pods of a Deployment are named NAME-HASH-RANDOM, those of a CronJob NAME-SCHEDULE-RANDOM,
 * those of a DaemonSet or Job NAME-RANDOM, and those of a StatefulSet NAME-ORDINAL. */
char *pods_workload_name(const char *pod)
{
    char *name = string_copy(pod);
    size_t length = strlen(name);
    if (cut_last_word(name, GENERATED, RANDOM_LENGTH, RANDOM_LENGTH)) {
        if (!cut_last_word(name, TEMPLATE_HASH, SHORTEST_WHOLE_HASH, LONGEST_HASH))
            cut_last_word(name, DIGITS, SCHEDULE_LENGTH, SCHEDULE_LENGTH);
    } else if (length == LONGEST_GENERATED_NAME &&
               strspn(name + length - RANDOM_LENGTH, GENERATED) == RANDOM_LENGTH) {
        /* Kubernetes truncated the name, including its last dash, to fit the random suffix. */
        name[length - RANDOM_LENGTH] = '\0';
        cut_last_word(name, TEMPLATE_HASH, 1, LONGEST_HASH);
    } else {
        cut_last_word(name, DIGITS, 1, RANDOM_LENGTH);
    }
    return name;
}

/* Sets the pod, its namespace and the service, if the pod has a directory in logs_dir. The listing
 * is not cached, because this runs only when a process gets a new cgroup. */
static void identify_pod(const char *logs_dir, const char *uid, struct workload *out)
{
    AUTO_CLOSEDIR dir = opendir(logs_dir);
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        if (!text_ends_with(entry->d_name, uid))
            continue;
        AUTO_FREE char *fields = string_copy(entry->d_name);
        char *rest = fields;
        const char *namespace = strsep(&rest, "_"), *pod = strsep(&rest, "_");
        if (!rest || strcmp(rest, uid) != 0)
            continue;
        AUTO_FREE char *service = pods_workload_name(pod);
        string_replace(&out->service, service);
        string_replace(&out->pod, pod);
        string_replace(&out->namespace, namespace);
        return;
    }
}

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

void cgroup_identify(const char *path, const char *pod_logs_dir, struct workload *out)
{
    workload_deinit(out);
    AUTO_FREE char *parts = string_copy(path);
    for (char *rest = parts, *part; (part = strsep(&rest, "/"));) {
        AUTO_FREE char *pod_uid = pod_uid_of(part);
        AUTO_FREE char *container = container_of(part);
        if (pod_uid) {
            /* The path components before a pod's describe only the node or its container
             * runtime. */
            workload_deinit(out);
            identify_pod(pod_logs_dir, pod_uid, out);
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
