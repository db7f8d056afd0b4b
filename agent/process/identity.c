#include "agent/process/identity.h"

#include <sys/stat.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

enum {
    MAX_CACHED_PROCESSES = 8192,
    NOT_NESTED = 1, /* The cached value for no inner pid, since a map cannot hold 0. */
};

void identities_deinit(struct identities *identities)
{
    map_deinit(&identities->by_instance);
}

static uint32_t inode_of(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 ? (uint32_t)file.st_ino : 0;
}

void identities_read_own(struct identities *identities)
{
    AUTO_FREE char *boot_id = file_read_line("/proc/sys/kernel/random/boot_id");
    identities->boot = boot_id ? map_key_of_string(boot_id).low : 0;
    identities->pid_namespace = inode_of("/proc/self/ns/pid");
}

/* The line NSpid lists the process's pid in each namespace, with the innermost last. */
static uint32_t read_innermost_pid(uint32_t pid)
{
    AUTO_FREE char *path = string_format("/proc/%u/status", pid);
    AUTO_FCLOSE status = fopen(path, "re");
    for (char line[512]; status && fgets(line, sizeof line, status);)
        if (text_starts_with(line, "NSpid:\t"))
            return (uint32_t)strtoul(strrchr(line, '\t'), NULL, 10);
    return 0;
}

static uint64_t read_inner_pid(const struct identities *identities, uint32_t pid)
{
    AUTO_FREE char *path = string_format("/proc/%u/ns/pid", pid);
    uint32_t pid_namespace = inode_of(path);
    if (pid_namespace == 0 || pid_namespace == identities->pid_namespace)
        return NOT_NESTED;
    uint32_t inner_pid = read_innermost_pid(pid);
    return inner_pid ? (uint64_t)pid_namespace << 32 | inner_pid : NOT_NESTED;
}

struct inner_pid identities_inner_pid(struct identities *identities, uint32_t pid,
                                      uint64_t instance)
{
    if (identities->boot == 0)
        return (struct inner_pid){0};
    if (identities->by_instance.count >= MAX_CACHED_PROCESSES)
        map_clear(&identities->by_instance);
    uint64_t *known = map_slot(&identities->by_instance, MAP_KEY(instance, pid));
    if (*known == 0)
        *known = read_inner_pid(identities, pid);
    if (*known == NOT_NESTED)
        return (struct inner_pid){0};
    return (struct inner_pid){(uint32_t)(*known >> 32), (uint32_t)*known};
}
