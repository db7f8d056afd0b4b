/* Tells a collector which processes are the same when several agents of one host sample them. A
 * process is identified by its kernel's boot, its innermost PID namespace and its pid there. */
#pragma once
#include "shared/base/map.h"

/* A zeroed struct is ready to use, from one thread at a time. */
struct identities {
    /* Set by identities_read_own. Both are 0 if they are unknown. */
    uint64_t boot;
    uint32_t pid_namespace; /* The inode number of the agent's PID namespace. */

    struct map by_instance;
};

/* Both are 0 for a process in the agent's own PID namespace, and for one that cannot be read. */
struct inner_pid {
    uint32_t pid_namespace, pid;
};

void identities_deinit(struct identities *identities);
void identities_read_own(struct identities *identities);
/* `instance` is that of struct process. Reads /proc only when it first meets the instance. */
struct inner_pid identities_inner_pid(struct identities *identities, uint32_t pid,
                                      uint64_t instance);
