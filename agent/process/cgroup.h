/* What the path of a cgroup says about the processes in it. Safe from any thread. */
#pragma once
#include "agent/model/workload.h"

/* The one path that best names a process's cgroup, from the text of /proc/PID/cgroup, or NULL.
 * It overwrites the text; the caller frees the path. */
char *cgroup_choose(char *text);

/* Replaces the contents of out. Pods are looked up in pod_logs_dir; see pods.h. */
void cgroup_identify(const char *path, const char *pod_logs_dir, struct workload *out);
