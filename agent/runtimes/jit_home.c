#include "agent/runtimes/jit_home.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"

static bool read_task_file(uint32_t pid, uint32_t tid, const char *name, struct buffer *out)
{
    char path[96];
    struct error ignored;
    snprintf(path, sizeof path, "/proc/%u/task/%u/%s", pid, tid, name);
    return file_read(path, 256 * KIB, out, &ignored);
}

/* The last number on a line: the innermost pid of "NStgid", the file system's uid of "Uid". */
static bool read_last_number(const char *status, const char *label, uint32_t *number)
{
    const char *line = strstr(status, label);
    const char *tab = line ? memrchr(line, '\t', strcspn(line + 1, "\n") + 1) : NULL;
    if (tab)
        *number = (uint32_t)strtoul(tab, NULL, 10);
    return tab != NULL;
}

static int64_t read_start_time(uint32_t pid)
{
    SCOPED_BUFFER stat = {0};
    /* Field 22, in ticks since boot. The second field may hold spaces, but ends with the last ")".
     */
    const char *at =
        read_task_file(pid, pid, "stat", &stat) ? strrchr(buffer_string(&stat), ')') : NULL;
    for (int field = 2; at && field < 22; field++)
        at = strchr(at + 1, ' ');
    if (!at)
        return 0;
    int64_t age_s =
        clock_read_ns(CLOCK_BOOTTIME) / NS_PER_S - strtoll(at, NULL, 10) / sysconf(_SC_CLK_TCK);
    return clock_wall_s() - age_s - 2; /* Each of the three was rounded. */
}

static int open_tmp(uint32_t tid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/root", tid);
    AUTO_CLOSE root = open(path, O_PATH | O_CLOEXEC);
    if (root < 0)
        return -1;
    struct open_how how = {.flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
                           .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
    int fd = (int)syscall(SYS_openat2, root, "tmp", &how, sizeof how);
    return fd >= 0 ? fd : openat(root, "tmp", (int)how.flags | O_NOFOLLOW);
}

bool jit_home_init(struct jit_home *home, uint32_t pid, uint32_t tid)
{
    *home = (struct jit_home){.tmp_fd = -1, .own_pid = pid};
    SCOPED_BUFFER status = {0};
    if (!read_task_file(pid, tid, "status", &status) ||
        !read_last_number(buffer_string(&status), "\nUid:", &home->uid))
        return false;
    read_last_number(buffer_string(&status), "\nNStgid:", &home->own_pid);
    home->started_s = read_start_time(pid);
    home->tmp_fd = open_tmp(tid);
    return true;
}

void jit_home_deinit(struct jit_home *home)
{
    file_close(&home->tmp_fd);
}

bool jit_home_owns(const struct jit_home *home, int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_uid == home->uid &&
           file.st_mtime >= home->started_s;
}

int jit_home_open_map(const struct jit_home *home, int current_fd)
{
    char name[32];
    snprintf(name, sizeof name, "perf-%u.map", home->own_pid);
    AUTO_CLOSE path_fd = openat(home->tmp_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    struct stat found, current;
    if (path_fd < 0 || !jit_home_owns(home, path_fd) || fstat(path_fd, &found) != 0 ||
        (current_fd >= 0 && fstat(current_fd, &current) == 0 && current.st_ino == found.st_ino))
        return -1;
    return file_reopen_regular(path_fd);
}
