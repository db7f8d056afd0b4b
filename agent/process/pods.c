/* The kubelet leaves three things on a node that name a container. In the order of their making:
 *
 * - The directory /var/log/pods/NAMESPACE_POD_UID, before the pod has any process.
 * - A mount of .../pods/UID/containers/CONTAINER/RANDOM inside the container, for its termination
 *   message, before the container's program starts. It can be seen only while a process lives.
 * - The link /var/log/containers/POD_NAMESPACE_CONTAINER-ID.log, after the program has started. A
 *   restarted container has a new id and a new link.
 *
 * So the mount names a container's first samples, and the link names processes that have exited or
 * changed their root. A pod's pause container has neither, as it has no name in the cluster.
 *
 * No file names the controller that made a pod, so that is inferred from the pod's name. Listings
 * are not cached, because they are read only when a process gets a new cgroup or has just
 * started. */
#include "agent/process/pods.h"

#include <envz.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

/* Kubernetes generates suffixes without vowels, so real words are seldom mistaken for them. */
#define GENERATED "bcdfghjklmnpqrstvwxz2456789"
#define TEMPLATE_HASH "456789bcdf" /* How Kubernetes spells the digits of a 32-bit hash. */
#define DIGITS "0123456789"
/* A CronJob's suffix is the number of minutes since 1970. This is one of 2021, which was the first
 * year with such suffixes. A date such as 20240131 is lower. */
#define EARLIEST_SCHEDULE "26800000"

enum {
    RANDOM_LENGTH = 5,
    LONGEST_GENERATED_NAME = 63,
    LONGEST_HASH = 10,
    SHORTEST_WHOLE_HASH = 6,
    SCHEDULE_LENGTH = 8,
    SHORTEST_CUT_SCHEDULE = 5, /* A CronJob's name has at most 52 characters. */
    LONGEST_INDEX = 5,
    SHORTEST_CUT_ID = 8,
    MAX_PROC_FILE_BYTES = 4 * MIB,
};

/* Returns the WORD of a final "-WORD" in name if it has this alphabet and length, or NULL. */
static char *last_word(char *name, const char *alphabet, size_t shortest, size_t longest)
{
    char *dash = strrchr(name, '-');
    if (!dash || dash == name)
        return NULL;
    size_t length = strspn(dash + 1, alphabet);
    return dash[1 + length] || length < shortest || length > longest ? NULL : dash + 1;
}

/* Removes a word that last_word found, with its dash. Returns whether there was one. */
static bool cut(char *word)
{
    if (word)
        word[-1] = '\0';
    return word != NULL;
}

/* Returns the final schedule in name, of which at least `shortest` digits are left, or NULL. */
static char *last_schedule(char *name, size_t shortest)
{
    char *word = last_word(name, DIGITS, shortest, SCHEDULE_LENGTH);
    return word && strncmp(word, EARLIEST_SCHEDULE, strlen(word)) >= 0 ? word : NULL;
}

static char *last_index(char *name)
{
    char *word = last_word(name, DIGITS, 1, LONGEST_INDEX);
    return word && (word[0] != '0' || !word[1]) ? word : NULL;
}

/* The pods of a Deployment are named NAME-HASH-RANDOM, those of a CronJob NAME-SCHEDULE-RANDOM,
 * those of a DaemonSet or Job NAME-RANDOM, and those of a StatefulSet NAME-INDEX. */
char *pods_workload_name(const char *pod)
{
    char *name = string_copy(pod);
    size_t length = strlen(name);
    if (cut(last_word(name, GENERATED, RANDOM_LENGTH, RANDOM_LENGTH))) {
        cut(last_word(name, TEMPLATE_HASH, SHORTEST_WHOLE_HASH, LONGEST_HASH)
                ?: last_schedule(name, SCHEDULE_LENGTH));
    } else if (length == LONGEST_GENERATED_NAME &&
               strspn(name + length - RANDOM_LENGTH, GENERATED) == RANDOM_LENGTH) {
        /* Kubernetes truncated the name, including its last dash, to fit the random suffix. */
        name[length - RANDOM_LENGTH] = '\0';
        cut(last_word(name, TEMPLATE_HASH, 1, LONGEST_HASH)
                ?: last_schedule(name, SHORTEST_CUT_SCHEDULE));
    } else {
        cut(last_index(name));
    }
    return name;
}

/* A static pod is named NAME-NODE. The node may have a domain that node_name lacks, or the reverse,
 * so domains are not compared. */
static char *static_workload_name(const char *pod, const char *node_name)
{
    size_t length = node_name ? strcspn(node_name, ".") : 0;
    for (const char *dash = pod; length && (dash = strchr(dash + 1, '-'));)
        if (strcspn(dash + 1, ".") == length && strncasecmp(dash + 1, node_name, length) == 0)
            return string_copy_n(pod, (size_t)(dash - pod));
    return string_copy(pod);
}

static DIR *open_logs(const struct node *node, const char *name)
{
    AUTO_FREE char *path = string_format("%s/%s", node->log_dir, name);
    return opendir(path);
}

void pods_identify(const struct node *node, const char *uid, struct workload *out)
{
    AUTO_CLOSEDIR dir = open_logs(node, "pods");
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        if (!text_ends_with(entry->d_name, uid))
            continue;
        AUTO_FREE char *fields = string_copy(entry->d_name);
        char *rest = fields;
        const char *namespace = strsep(&rest, "_"), *pod = strsep(&rest, "_");
        if (!rest || !*pod || strcmp(rest, uid) != 0)
            continue;
        bool is_static = !strchr(uid, '-'); /* Its uid is a hash of its manifest. */
        AUTO_FREE char *service =
            is_static ? static_workload_name(pod, node->name) : pods_workload_name(pod);
        string_replace(&out->service, service);
        string_replace(&out->pod, pod);
        string_replace(&out->pod_uid, uid);
        string_replace(&out->namespace, namespace);
        out->is_incomplete = true;
        return;
    }
}

/* The kubelet shortens a link's name to NAME_MAX, at the cost of the id's end. */
static char *container_name_from_link(const struct node *node, const struct workload *workload)
{
    AUTO_FREE char *prefix = string_format("%s_%s_", workload->pod, workload->namespace);
    AUTO_CLOSEDIR dir = workload->container ? open_logs(node, "containers") : NULL;
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        const char *name = text_after(entry->d_name, prefix);
        const char *dash = name ? strrchr(name, '-') : NULL;
        size_t id_length = dash ? strcspn(dash + 1, ".") : 0;
        if (id_length >= SHORTEST_CUT_ID && strncmp(dash + 1, workload->container, id_length) == 0)
            return string_copy_n(name, (size_t)(dash - name));
    }
    return NULL;
}

static bool read_proc_file(const struct node *node, uint32_t tid, const char *name,
                           struct buffer *out)
{
    AUTO_FREE char *path = string_format("%s/%u/%s", node->proc_dir, tid, name);
    struct error ignored;
    return file_read(path, MAX_PROC_FILE_BYTES, out, &ignored);
}

struct termination_file {
    char pod_uid[37], container_name[64];
};

/* Finds a thread's mount of a termination message. If pod_uid is given, it must be that pod's. */
static bool find_termination_file(const struct node *node, uint32_t tid, const char *pod_uid,
                                  struct termination_file *out)
{
    SCOPED_BUFFER mounts = {0};
    if (!read_proc_file(node, tid, "mountinfo", &mounts))
        return false;
    for (char *rest = buffer_string(&mounts), *line; (line = strsep(&rest, "\n"));) {
        /* The fourth field is the mounted file's path within its file system. */
        const char *path = NULL;
        for (int field = 0; field < 4; field++)
            path = strsep(&line, " ");
        for (; path && (path = strchr(path, '/')); path++) {
            char random;
            if (sscanf(path, "/%36[-0-9a-f]/containers/%63[-0-9a-z]/%c", out->pod_uid,
                       out->container_name, &random) == 3 &&
                (!pod_uid || strcmp(out->pod_uid, pod_uid) == 0))
                return true;
        }
    }
    return false;
}

char *pods_find_uid(const struct node *node, uint32_t tid)
{
    struct termination_file file;
    return find_termination_file(node, tid, NULL, &file) ? string_copy(file.pod_uid) : NULL;
}

/* The pods of an indexed Job are named NAME-INDEX-RANDOM, and only their environment tells them
 * from those of a Job whose own name ends in a number. Returns whether the service changed. */
static bool cut_job_index(const struct node *node, uint32_t tid, struct workload *workload)
{
    char *index = last_index(workload->service);
    bool is_already_cut = strlen(workload->service) + 1 + RANDOM_LENGTH != strlen(workload->pod);
    if (!index || is_already_cut)
        return false;
    SCOPED_BUFFER environment = {0};
    if (!read_proc_file(node, tid, "environ", &environment) || environment.size == 0) {
        /* The container runtime's own threads end at the exec, so a later thread must tell. */
        workload->is_incomplete = true;
        return false;
    }
    const char *value =
        envz_get(buffer_string(&environment), environment.size, "JOB_COMPLETION_INDEX");
    if (!value || strcmp(value, index) != 0)
        return false;
    cut(index);
    bool may_be_truncated = strlen(workload->pod) == LONGEST_GENERATED_NAME;
    cut(last_schedule(workload->service, may_be_truncated ? 1 : SCHEDULE_LENGTH));
    return true;
}

bool pods_complete(const struct node *node, uint32_t tid, struct workload *workload)
{
    if (!workload->is_incomplete)
        return false;
    AUTO_FREE char *name = container_name_from_link(node, workload);
    /* Until the link exists, the thread may be the runtime's, with another environment. */
    workload->is_incomplete = !name;
    bool has_changed = cut_job_index(node, tid, workload);
    if (workload->container_name)
        return has_changed;
    struct termination_file file;
    if (!name && find_termination_file(node, tid, workload->pod_uid, &file))
        name = string_copy(file.container_name);
    workload->container_name = TAKE(name);
    return has_changed || workload->container_name;
}
