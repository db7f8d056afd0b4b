/* Finds a process's service, container and pod from its cgroup and local files. Thread-safe. */
#pragma once
#include "agent/process/pods.h"

/* Takes the text of /proc/PID/cgroup, and overwrites it. Returns a copy of the cgroup path that
 * best identifies the process's container or service, or NULL. */
char *cgroup_choose(char *text);

/* Replaces the contents of out with the service, container and pod that a cgroup path stands for.
 * tid is a thread in that cgroup, and may have exited. */
void cgroup_identify(const struct node *node, uint32_t tid, const char *path, struct workload *out);
