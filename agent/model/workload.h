/* What a process is a part of. All zeroes is an unknown workload. It owns its strings. */
#pragma once
#include "shared/base/buffer.h"

struct workload {
    char *service;   /* A systemd unit, or what a pod is a replica of. */
    char *container; /* The runtime's id. */
    char *pod, *namespace;
};

void workload_deinit(struct workload *workload);
/* Replaces the contents of to. */
void workload_copy(struct workload *to, const struct workload *from);

/* A list of labels with distinct keys; all zeroes is an empty one. It owns its strings. */

struct label {
    char *key, *value;
};

struct labels {
    ARRAY(struct label) list;
};

void labels_deinit(struct labels *labels);
void labels_set(struct labels *labels, const char *key, const char *value);
/* Replaces the contents of to. */
void labels_copy(struct labels *to, const struct labels *from);
void labels_pack(const struct labels *labels, struct buffer *out);
