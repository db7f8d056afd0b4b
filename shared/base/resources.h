/* How much memory and CPU this process may use, by the machine and by the process's cgroups. Both
 * versions of cgroups count, and so does every ancestor that the process can see.
 *
 * `root` is put before the paths of /proc and of the cgroups' mounts. It is "" except in tests. */
#pragma once
#include <stdint.h>

uint64_t resources_memory_bytes(const char *root);
/* A quota of a part of a CPU is rounded up, so the result is at least 1. */
unsigned resources_cpu_count(const char *root);
