/* Finds the service, container and Kubernetes pod of a process from the path of its cgroup. It uses
 * only files on the node. Safe from any thread. */
#pragma once
#include "agent/model/workload.h"

/* Returns the most informative path in the text of /proc/PID/cgroup, or NULL. The text is
 * overwritten. The caller frees the path. */
char *cgroup_choose(char *text);

/* Replaces the contents of out with the workload of a cgroup. Pods are looked up in pod_logs_dir,
 * which is normally PODS_LOG_DIR. */
void cgroup_identify(const char *path, const char *pod_logs_dir, struct workload *out);

/* The kubelet creates a directory named NAMESPACE_POD_UID here before it starts a pod. */
#define PODS_LOG_DIR "/var/log/pods"

/* Returns a pod's name without the suffixes that its controller added. The caller frees it. */
char *pods_workload_name(const char *pod);
