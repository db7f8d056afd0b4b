/* Sums up the runtimes of all hosts for `farstack status`, so that a large fleet gives a few rows.
 */
#pragma once
#include "collector/profile/names.h"

/* A row of the view `runtimes`. An unknown text is "", and the times are Unix seconds. */
struct runtime_facts {
    const char *host, *name, *version, *path, *problem;
    int64_t sampled, unread;
    int64_t since, last_seen;
};
typedef ARRAY(struct runtime_facts) runtime_list;

struct runtime_groups {
    /* Has an entry for each name and problem. Those with a problem come first, and then those with
     * the most samples. */
    ARRAY(struct runtime_group {
        char *name, *problem;
        struct names versions, paths, hosts;
        int64_t sampled, unread;
    })
    list;
};

/* Fills a zeroed struct from the runtimes that were seen at `since` or later, and reorders the
 * list. It leaves out a problem that has been cured by putting another version in the runtime's
 * place. */
void runtime_groups_fill(struct runtime_groups *groups, runtime_list *runtimes, int64_t since);
void runtime_groups_deinit(struct runtime_groups *groups);
