#include "agent/perf/target.h"

#include <linux/magic.h>
#include <mntent.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

#define CPU_SYSFS_DIR "/sys/devices/system/cpu"

void target_deinit(struct target *target)
{
    pids_deinit(&target->pids);
    free(target->cgroup_dir);
}

bool target_add_process(struct target *target, uint32_t pid, struct error *err)
{
    uint32_t leader = procfs_process_of(pid);
    if (!leader || !procfs_is_running(leader))
        return error_set(err, ERROR_SYSTEM, "no such process: %u; check the pid with ps", pid);
    target->kind = TARGET_PROCESSES;
    if (!pids_contain(&target->pids, leader))
        ARRAY_PUSH(target->pids.list, leader);
    return true;
}

static bool is_cgroup(const char *path)
{
    struct statfs system;
    AUTO_FREE char *members = string_format("%s/cgroup.procs", path);
    return statfs(members, &system) == 0 &&
           (system.f_type == CGROUP2_SUPER_MAGIC || system.f_type == CGROUP_SUPER_MAGIC);
}

/* Returns the mount point of the cgroup hierarchy that has the perf_event controller, or NULL. That
 * is the unified hierarchy, unless a v1 hierarchy has claimed the controller. */
static char *find_hierarchy(void)
{
    AUTO_FCLOSE mounts = fopen("/proc/self/mounts", "re");
    char *root = NULL;
    for (const struct mntent *mount; mounts && (mount = getmntent(mounts));)
        if ((!root && strcmp(mount->mnt_type, "cgroup2") == 0) ||
            (strcmp(mount->mnt_type, "cgroup") == 0 && hasmntopt(mount, "perf_event")))
            string_replace(&root, mount->mnt_dir);
    return root;
}

static uint64_t inode_of(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 ? file.st_ino : 0;
}

bool target_set_cgroup(struct target *target, const char *path, struct error *err)
{
    AUTO_FREE char *root = find_hierarchy();
    AUTO_FREE char *dir = *path && is_cgroup(path)
                              ? string_copy(path)
                              : string_format("%s/%s", root ?: "/sys/fs/cgroup", path);
    if (!*path || !is_cgroup(dir))
        return error_set(err, ERROR_SYSTEM, "no such cgroup: '%s'; name a directory under %s", path,
                         root ?: "a mounted cgroup file system");
    target->kind = TARGET_CGROUP;
    target->cgroup_inode = inode_of(dir);
    target->cgroup_dir = TAKE(dir);
    return true;
}

static bool add_members(void *context, const char *path)
{
    struct pids *pids = context;
    AUTO_FCLOSE members = text_ends_with(path, "/cgroup.procs") ? fopen(path, "re") : NULL;
    for (char line[32]; members && fgets(line, sizeof line, members);)
        ARRAY_PUSH(pids->list, (uint32_t)strtoul(line, NULL, 10));
    return true;
}

void target_list_processes(const struct target *target, struct pids *pids)
{
    if (target->kind == TARGET_HOST)
        procfs_list_processes(pids);
    if (target->kind == TARGET_CGROUP)
        file_walk(target->cgroup_dir, add_members, pids);
    ARRAY_EACH (pid, target->pids.list)
        ARRAY_PUSH(pids->list, *pid);
}

bool target_has_ended(struct target *target)
{
    if (target->kind == TARGET_CGROUP)
        return inode_of(target->cgroup_dir) != target->cgroup_inode;
    if (target->kind != TARGET_PROCESSES)
        return false;
    size_t *count = &target->pids.list.count;
    while (*count > 0 && !procfs_is_running(target->pids.list.items[*count - 1]))
        --*count;
    return *count == 0;
}

int target_open_pidfd(const struct target *target)
{
    if (target->kind != TARGET_PROCESSES || target->pids.list.count == 0)
        return -1;
    return (int)syscall(SYS_pidfd_open, target->pids.list.items[target->pids.list.count - 1], 0);
}

void cpus_deinit(struct cpus *cpus)
{
    ARRAY_FREE(cpus->list);
}

void cpus_parse(const char *text, struct cpus *cpus)
{
    for (char *end; text && *text; text = *end == ',' ? end + 1 : NULL) {
        long first = strtol(text, &end, 10);
        long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long cpu = first; cpu <= last; cpu++)
            ARRAY_PUSH(cpus->list, (int)cpu);
    }
}

void cpus_list(const char *state, struct cpus *cpus)
{
    AUTO_FREE char *text = file_read_line(CPU_SYSFS_DIR "/%s", state);
    if (!text)
        text = string_format("0-%ld", sysconf(_SC_NPROCESSORS_ONLN) - 1);
    cpus_parse(text, cpus);
}

/* A CPU's generation is the inode number of its topology directory, which the kernel creates again
 * each time the CPU starts. A new number reveals, without waking the CPU, that it went offline and
 * came back between two calls, as happens in a suspend. */
void cpus_list_new(struct map *known, struct cpus *new_cpus)
{
    SCOPED(cpus) online = {0};
    cpus_list("online", &online);
    struct map generations = {0};
    ARRAY_EACH (cpu, online.list) {
        AUTO_FREE char *path = string_format(CPU_SYSFS_DIR "/cpu%d/topology", *cpu);
        uint64_t generation = inode_of(path) ?: UINT64_MAX;
        map_put(&generations, MAP_KEY(0, *cpu), generation);
        if (generation != map_get(known, MAP_KEY(0, *cpu)))
            ARRAY_PUSH(new_cpus->list, *cpu);
    }
    map_deinit(known);
    *known = generations;
}
