/* Whom to sample. */
#pragma once
#include "agent/process/procfs.h"

enum target_kind {
    TARGET_HOST,
    TARGET_CGROUP,
    TARGET_PROCESSES,
    TARGET_COMMAND, /* One process, from its next exec on. */
};

struct target {
    enum target_kind kind;
    struct pids pids;
    char *cgroup_dir;
    uint64_t cgroup_inode; /* A cgroup made later at the same path is another one. */
};

void target_deinit(struct target *target);

/* A thread's id stands for its process. */
bool target_add_process(struct target *target, uint32_t pid, struct error *err);
/* Takes a directory of a cgroup file system, or a path as /proc/PID/cgroup shows it. */
bool target_set_cgroup(struct target *target, const char *path, struct error *err);

/* Appends the processes that it has now. */
void target_list_processes(const struct target *target, struct pids *pids);

/* Forgets processes that have ended. True after the last of them, or once the cgroup is removed. */
bool target_has_ended(struct target *target);
/* A descriptor that becomes readable when it is worth asking that again, or -1 if there is none. */
int target_open_end(const struct target *target);
