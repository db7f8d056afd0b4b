/* Names Kubernetes pods from the node's files alone. Safe from any thread. */
#pragma once
#include "agent/model/workload.h"

/* The kubelet makes a directory NAMESPACE_POD_UID here before it starts a pod. */
#define PODS_LOG_DIR "/var/log/pods"

/* Sets the pod, its namespace and the service, if the pod has a directory in logs_dir. */
void pods_identify(const char *logs_dir, const char *uid, struct workload *out);

/* A pod's name without what its controller added. The caller frees it. */
char *pods_workload_name(const char *pod);
