/* What a process is a part of. All zeroes is an unknown workload. It owns its strings. */
#pragma once

struct workload {
    char *service;   /* A systemd unit, or what a pod is a replica of. */
    char *container; /* The runtime's id. */
    char *pod, *namespace;
};

void workload_deinit(struct workload *workload);
/* Replaces the contents of to. */
void workload_copy(struct workload *to, const struct workload *from);
