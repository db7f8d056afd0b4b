/* The target says what to sample: the host, a cgroup, some processes or a command. This module also
 * tracks the CPUs on which the target can run. Use each object from one thread at a time. */
#pragma once
#include "agent/process/procfs.h"
#include "shared/base/map.h"

enum target_kind {
    TARGET_HOST,
    TARGET_CGROUP,
    TARGET_PROCESSES,
    TARGET_COMMAND, /* A process that the agent started, from its exec onwards. */
};

struct target {
    enum target_kind kind;
    struct pids pids;
    char *cgroup_dir;
    uint64_t cgroup_inode; /* Tells the cgroup apart from a later one at the same path. */
};

void target_deinit(struct target *target);

static inline bool target_follows_tasks(const struct target *target)
{
    return target->kind == TARGET_PROCESSES || target->kind == TARGET_COMMAND;
}

/* Adds a process to the target. Given the id of a thread, it adds the thread's whole process. */
bool target_add_process(struct target *target, uint32_t pid, struct error *err);
/* Makes a cgroup the target. path is its directory, or its path as /proc/PID/cgroup shows it. */
bool target_set_cgroup(struct target *target, const char *path, struct error *err);

/* Appends the processes that currently belong to the target. */
void target_list_processes(const struct target *target, struct pids *pids);

/* Returns whether all the target's processes have exited, or its cgroup has been removed. It may
 * remove exited processes from the target. */
bool target_has_ended(struct target *target);
/* Returns a descriptor that becomes readable when target_has_ended is worth calling again. Returns
 * -1 if there is none, in which case the caller must poll. */
int target_open_pidfd(const struct target *target);

/* A list of CPU numbers. A zeroed struct is an empty list. */
struct cpus {
    ARRAY(int) list;
};

void cpus_deinit(struct cpus *cpus);

/* Appends the CPUs in a list such as "0-3,8". The text may be NULL. */
void cpus_parse(const char *text, struct cpus *cpus);
/* Appends the CPUs in a state that sysfs lists: "online", or "present" to include offline ones. */
void cpus_list(const char *state, struct cpus *cpus);
/* Appends the CPUs that have come online since the last call. The map `known` starts empty, and
 * maps MAP_KEY(0, cpu) to a number that changes each time the CPU comes online. */
void cpus_list_new(struct map *known, struct cpus *new_cpus);
