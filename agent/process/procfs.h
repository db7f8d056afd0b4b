/* Small questions about processes, answered from /proc. Safe from any thread. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

/* Process or thread ids; all zeroes is an empty list. */
struct pids {
    ARRAY(uint32_t) list;
};

void pids_deinit(struct pids *pids);
bool pids_contain(const struct pids *pids, uint32_t pid);

/* These append to the list. */
void procfs_list_processes(struct pids *pids);
void procfs_list_threads(uint32_t pid, struct pids *tids);
void procfs_list_descendants(uint32_t pid, struct pids *pids);

struct task_status {
    char name[64];
    char state; /* The letter that ps shows. */
    bool has_exited;
    uint32_t parent_pid;
};

bool procfs_read_task(uint32_t pid, uint32_t tid, struct task_status *status);
/* The pid of the process that a thread belongs to, or 0. */
uint32_t procfs_process_of(uint32_t tid);
/* False while exec is still setting up the program, and again once the task has exited. */
bool procfs_has_program(uint32_t tid);
/* True if we may not inspect it, as when it runs a set-user-ID program or one we cannot read. */
bool procfs_is_protected(uint32_t pid);
/* True while any of its threads has not exited. */
bool procfs_is_running(uint32_t pid);

/* A setting under /proc/sys/kernel. */
long procfs_kernel_setting(const char *name, long fallback);
