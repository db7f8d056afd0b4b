/* Reads simple facts about processes from /proc. Safe from any thread. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

/* A list of process or thread ids. All zeroes is an empty list. */
struct pids {
    ARRAY(uint32_t) list;
};

void pids_deinit(struct pids *pids);
bool pids_contain(const struct pids *pids, uint32_t pid);

/* These functions append to the list. */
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
/* Returns the pid of the process that a thread belongs to, or 0. */
uint32_t procfs_process_of(uint32_t tid);
/* Returns false while an exec is still setting up the program, and after the task has exited. */
bool procfs_has_program(uint32_t tid);
/* Reads the addresses at which the code of the main program was loaded, or zeroes. */
void procfs_read_code_range(uint32_t tid, uint64_t *start, uint64_t *end);
/* Returns whether the kernel forbids us to inspect the process, as it does for a set-user-ID or
 * unreadable program. */
bool procfs_is_protected(uint32_t pid);
/* Returns whether any thread of the process is still alive. */
bool procfs_is_running(uint32_t pid);

/* Returns the Unix time at which the process started, rounded down by up to three seconds, or 0. */
int64_t procfs_start_time(uint32_t pid);

/* Removes the " (deleted)" that the kernel appends to the path of an unlinked file or cgroup.
 * Returns whether it was there. */
bool procfs_remove_deleted_mark(char *path);

/* Returns a numeric setting from /proc/sys/kernel, or the fallback if it cannot be read. */
long procfs_kernel_setting(const char *name, long fallback);
