/* Where a running process keeps its perf map, and who must own it.
 *
 * The agent may be root and the process anybody's, in a container. So a file is reached only within
 * the process's root, and read only if the process's user owns it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct jit_home {
    int tmp_fd;       /* Outlives the process and its mounts; -1 if it has no /tmp. */
    uint32_t own_pid; /* As the process sees it. */
    uid_t uid;
    int64_t started_s; /* Unix time; older files are a former holder's of the pid. */
};

/* Asks /proc through one of the process's threads. False if that is gone or not ours to see. */
bool jit_home_init(struct jit_home *home, uint32_t pid, uint32_t tid);
void jit_home_deinit(struct jit_home *home);

bool jit_home_owns(const struct jit_home *home, int fd);
/* -1 if there is no acceptable map, or if it is the file that current_fd already has. */
int jit_home_open_map(const struct jit_home *home, int current_fd);
