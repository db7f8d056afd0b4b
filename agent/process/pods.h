/* Names a process's Kubernetes namespace, workload, pod and container from files on the node,
 * without the API server. Thread-safe. */
#pragma once
#include "agent/model/workload.h"

/* The machine whose files are read. */
struct node {
    const char *name;     /* Its name in the cluster, or NULL. */
    const char *log_dir;  /* Normally /var/log. */
    const char *proc_dir; /* Normally /proc. */
};

/* Sets the namespace, the pod and the service, if the kubelet knows a pod with this uid. */
void pods_identify(const struct node *node, const char *uid, struct workload *out);

/* Adds to a pod's workload what is known only once its container has started. tid is a thread in
 * the container. Returns whether a name changed. Call it again while is_incomplete stays set. */
bool pods_complete(const struct node *node, uint32_t tid, struct workload *workload);

/* Returns the uid of the pod whose files a thread has mounted, or NULL. The caller frees it. */
char *pods_find_uid(const struct node *node, uint32_t tid);

/* Returns a pod's name without the suffixes that its controller added. The caller frees it. */
char *pods_workload_name(const char *pod);
