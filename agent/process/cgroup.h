/* Finds a process's service, container and pod from its cgroup and local files. Thread-safe. */
#pragma once
#include "agent/model/workload.h"

/* Takes the text of /proc/PID/cgroup, and overwrites it. Returns a copy of the cgroup path that
 * best identifies the process's container or service, or NULL. */
char *cgroup_choose(char *text);

/* Replaces the contents of out with the service, container and pod that a cgroup path stands for.
 * pod_logs_dir is normally PODS_LOG_DIR. */
void cgroup_identify(const char *path, const char *pod_logs_dir, struct workload *out);

/* The kubelet creates a directory named NAMESPACE_POD_UID here before it starts a pod. */
#define PODS_LOG_DIR "/var/log/pods"

/* Returns a pod's name without the suffixes that its controller added. The caller frees it. */
char *pods_workload_name(const char *pod);
