/* Describes what a process belongs to: its workload (service, container and pod) and its labels. */
#pragma once
#include "shared/base/buffer.h"

/* All zeroes is an unknown workload. A workload owns its strings. */
struct workload {
    char *service;   /* A systemd unit, or the Kubernetes workload that created the pod. */
    char *container; /* The id that the container runtime gave it. */
    char *pod, *pod_uid, *namespace;
    char *container_name; /* The container's name in its pod. */
    bool is_incomplete;   /* The pod's container may still be starting; see pods_complete. */
};

void workload_deinit(struct workload *workload);
void workload_copy(struct workload *to, const struct workload *from); /* Replaces the contents. */

struct label {
    char *key, *value;
};

/* A list of labels with distinct keys, which owns its strings. All zeroes is an empty list. */
struct labels {
    ARRAY(struct label) list;
};

void labels_deinit(struct labels *labels);
void labels_set(struct labels *labels, const char *key, const char *value);
void labels_copy(struct labels *to, const struct labels *from); /* Replaces the contents. */
void labels_pack(const struct labels *labels, struct buffer *out);
