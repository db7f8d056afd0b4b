#include "agent/process/procfs.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

enum {
    STAT_START_TIME = 22,
    STAT_START_CODE = 26,
    STAT_END_CODE = 27,
};

void pids_deinit(struct pids *pids)
{
    ARRAY_FREE(pids->list);
}

bool pids_contain(const struct pids *pids, uint32_t pid)
{
    for (size_t i = 0; i < pids->list.count; i++)
        if (pids->list.items[i] == pid)
            return true;
    return false;
}

static void list_numbered(const char *path, struct pids *pids)
{
    AUTO_CLOSEDIR dir = opendir(path);
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        uint32_t pid = (uint32_t)strtoul(entry->d_name, NULL, 10);
        if (pid != 0)
            ARRAY_PUSH(pids->list, pid);
    }
}

void procfs_list_processes(struct pids *pids)
{
    list_numbered("/proc", pids);
}

void procfs_list_threads(uint32_t pid, struct pids *tids)
{
    AUTO_FREE char *path = string_format("/proc/%u/task", pid);
    list_numbered(path, tids);
}

void procfs_list_descendants(uint32_t pid, struct pids *pids)
{
    SCOPED(pids) all = {0};
    SCOPED(pids) parents = {0};
    procfs_list_processes(&all);
    ARRAY_EACH (other, all.list) {
        struct task_status status;
        ARRAY_PUSH(parents.list, procfs_read_task(*other, *other, &status) ? status.parent_pid : 0);
    }
    /* This is a breadth-first search, which uses the output list as its queue. */
    for (size_t next = pids->list.count;; pid = pids->list.items[next++]) {
        for (size_t i = 0; i < parents.list.count; i++) {
            if (parents.list.items[i] == pid) {
                parents.list.items[i] = 0;
                ARRAY_PUSH(pids->list, all.list.items[i]);
            }
        }
        if (next == pids->list.count)
            return;
    }
}

/* Reads the start of one of a thread's files as a string. */
static bool read_task_file(uint32_t pid, uint32_t tid, const char *name, char *text,
                           size_t capacity)
{
    AUTO_FREE char *path = string_format("/proc/%u/task/%u/%s", pid, tid, name);
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, capacity - 1);
    text[MAX(got, 0)] = '\0';
    return got > 0;
}

/* The file starts with "TID (NAME) STATE PARENT". The name may contain any character, even ")". */
bool procfs_read_task(uint32_t pid, uint32_t tid, struct task_status *status)
{
    char text[256];
    if (!read_task_file(pid, tid, "stat", text, sizeof text))
        return false;
    const char *before = strchr(text, '('), *after = strrchr(text, ')');
    if (!before || !after || strlen(after) < strlen(") S 0"))
        return false;
    snprintf(status->name, sizeof status->name, "%.*s", (int)(after - before - 1), before + 1);
    status->state = after[2];
    status->has_exited = after[2] == 'Z' || after[2] == 'X';
    status->parent_pid = (uint32_t)strtoul(after + 3, NULL, 10);
    return true;
}

uint32_t procfs_process_of(uint32_t tid)
{
    char text[512];
    read_task_file(tid, tid, "status", text, sizeof text);
    const char *field = strstr(text, "\nTgid:");
    return field ? (uint32_t)strtoul(field + strlen("\nTgid:"), NULL, 10) : 0;
}

/* Returns a numeric field of /proc/TID/stat, numbered from 1 as in proc(5), or 0 on failure. The
 * second field may contain spaces, but it ends at the last ")". */
static uint64_t read_stat_field(uint32_t tid, int wanted)
{
    char text[1024];
    read_task_file(tid, tid, "stat", text, sizeof text);
    const char *field = strrchr(text, ')');
    for (int number = 2; field && number < wanted; number++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

/* During an exec, the kernel sets the field startcode only after it has set up the environment. */
bool procfs_has_program(uint32_t tid)
{
    return read_stat_field(tid, STAT_START_CODE) != 0;
}

void procfs_read_code_range(uint32_t tid, uint64_t *start, uint64_t *end)
{
    *start = read_stat_field(tid, STAT_START_CODE);
    *end = read_stat_field(tid, STAT_END_CODE);
}

int64_t procfs_start_time(uint32_t pid)
{
    int64_t ticks_since_boot = (int64_t)read_stat_field(pid, STAT_START_TIME);
    if (ticks_since_boot == 0)
        return 0;
    int64_t age_s =
        clock_read_ns(CLOCK_BOOTTIME) / NS_PER_S - ticks_since_boot / sysconf(_SC_CLK_TCK);
    return clock_wall_s() - age_s - 2; /* The margin allows for the rounding of all three terms. */
}

bool procfs_remove_deleted_mark(char *path)
{
    bool is_marked = text_ends_with(path, " (deleted)");
    if (is_marked)
        *strrchr(path, ' ') = '\0';
    return is_marked;
}

bool procfs_is_protected(uint32_t pid)
{
    char first;
    AUTO_FREE char *path = string_format("/proc/%u/exe", pid);
    return readlink(path, &first, 1) < 0 && errno == EACCES && procfs_is_running(pid);
}

bool procfs_is_running(uint32_t pid)
{
    struct task_status leader;
    if (!procfs_read_task(pid, pid, &leader))
        return false;
    if (!leader.has_exited)
        return true;
    SCOPED(pids) tids = {0};
    procfs_list_threads(pid, &tids);
    /* The main thread is read again, because a thread that calls exec takes over its tid. */
    return tids.list.count > 1 || (procfs_read_task(pid, pid, &leader) && !leader.has_exited);
}

long procfs_kernel_setting(const char *name, long fallback)
{
    AUTO_FREE char *text = file_read_line("/proc/sys/kernel/%s", name);
    return text ? strtol(text, NULL, 10) : fallback;
}
