#include "agent/process/pods.h"

#include "shared/base/files.h"
#include "shared/base/text.h"

/* Kubernetes leaves the vowels out of what it generates, so words are seldom mistaken for it. */
#define GENERATED "bcdfghjklmnpqrstvwxz2456789"
#define TEMPLATE_HASH "456789bcdf" /* The digits of a 32-bit number, in that alphabet. */
#define DIGITS "0123456789"

enum {
    RANDOM_LENGTH = 5,
    LONGEST_GENERATED_NAME = 63,
    LONGEST_HASH = 10,
    SHORTEST_WHOLE_HASH = 6,
    SCHEDULE_LENGTH = 8, /* A CronJob's minutes since 1970. */
};

/* Cuts off a dash and the word after it, if that is of this alphabet and length. */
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

/* A Deployment's pods are NAME-HASH-RANDOM, a CronJob's NAME-SCHEDULE-RANDOM, a DaemonSet's or
 * Job's NAME-RANDOM, and a StatefulSet's NAME-ORDINAL. */
char *pods_workload_name(const char *pod)
{
    char *name = string_copy(pod);
    size_t length = strlen(name);
    if (cut_last_word(name, GENERATED, RANDOM_LENGTH, RANDOM_LENGTH)) {
        if (!cut_last_word(name, TEMPLATE_HASH, SHORTEST_WHOLE_HASH, LONGEST_HASH))
            cut_last_word(name, DIGITS, SCHEDULE_LENGTH, SCHEDULE_LENGTH);
    } else if (length == LONGEST_GENERATED_NAME &&
               strspn(name + length - RANDOM_LENGTH, GENERATED) == RANDOM_LENGTH) {
        /* What comes before the random part was cut short to make room for it. */
        name[length - RANDOM_LENGTH] = '\0';
        cut_last_word(name, TEMPLATE_HASH, 1, LONGEST_HASH);
    } else {
        cut_last_word(name, DIGITS, 1, RANDOM_LENGTH);
    }
    return name;
}

/* Only a process that changes its cgroup is looked up, so the listing is not worth keeping. */
void pods_identify(const char *logs_dir, const char *uid, struct workload *out)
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
