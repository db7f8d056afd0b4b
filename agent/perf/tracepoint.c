#include "agent/perf/tracepoint.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <mntent.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

static int open_dir(int parent_fd, const char *path)
{
    return openat(parent_fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* errno is ENOENT if there is no mount. */
static int open_mounted_events(void)
{
    AUTO_FCLOSE mounts = fopen("/proc/self/mounts", "re");
    int cause = ENOENT;
    for (const struct mntent *mount; mounts && (mount = getmntent(mounts));) {
        if (strcmp(mount->mnt_type, "tracefs") != 0)
            continue;
        AUTO_FREE char *path = string_format("%s/events", mount->mnt_dir);
        int fd = open_dir(AT_FDCWD, path);
        if (fd >= 0)
            return fd;
        cause = errno;
    }
    errno = cause;
    return -1;
}

/* The mount is attached to no directory, and ends with the descriptor. */
static int open_private_events(void)
{
    AUTO_CLOSE context = (int)syscall(SYS_fsopen, "tracefs", FSOPEN_CLOEXEC);
    if (context < 0 || syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) != 0)
        return -1;
    AUTO_CLOSE root = (int)syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, MOUNT_ATTR_RDONLY);
    return root < 0 ? -1 : open_dir(root, "events");
}

static bool explain_denial(struct error *err)
{
    return error_set(err, ERROR_SYSTEM,
                     "permission denied: tracepoints are listed in tracefs, and reading that needs "
                     "root or CAP_DAC_READ_SEARCH");
}

static int open_events(struct error *err)
{
    int fd = open_mounted_events();
    bool is_mounted = fd >= 0 || errno != ENOENT;
    if (fd < 0)
        fd = open_private_events();
    if (fd < 0 && is_mounted)
        explain_denial(err);
    else if (fd < 0 && errno == ENODEV)
        error_set(err, ERROR_SYSTEM,
                  "this kernel has no tracepoints (CONFIG_EVENT_TRACING); use a software event "
                  "such as context-switches or page-faults");
    else if (fd < 0)
        error_set(err, ERROR_SYSTEM,
                  "tracepoints need tracefs, which is not mounted; as root, run: mount -t tracefs "
                  "tracefs /sys/kernel/tracing");
    return fd;
}

/* The name itself if the directory has it, else one like it, or NULL. The caller frees it. */
static char *nearest_entry(int events_fd, const char *path, const char *name)
{
    int fd = open_dir(events_fd, path);
    AUTO_CLOSEDIR dir = fd < 0 ? NULL : fdopendir(fd);
    struct text_guess guess = {.word = name};
    char *nearest = NULL, *longer = NULL;
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        if (entry->d_type != DT_DIR || entry->d_name[0] == '.')
            continue;
        text_guess_consider(&guess, entry->d_name);
        if (guess.best == entry->d_name) {
            string_replace(&nearest, entry->d_name);
            guess.best = nearest;
        }
        if (*name && text_ends_with(entry->d_name, name))
            string_replace(&longer, entry->d_name);
    }
    if (nearest)
        free(longer);
    return nearest ?: longer;
}

static bool explain_unknown(int events_fd, const char *subsystem, const char *name,
                            struct error *err)
{
    AUTO_FREE char *near_subsystem = nearest_entry(events_fd, ".", subsystem);
    AUTO_FREE char *near_name =
        near_subsystem ? nearest_entry(events_fd, near_subsystem, name) : NULL;
    if (near_name)
        return error_set(err, ERROR_USAGE, "unknown tracepoint; did you mean '%s:%s'?",
                         near_subsystem, near_name);
    return error_set(err, ERROR_USAGE,
                     "unknown tracepoint; 'perf list tracepoint' or the file available_events in "
                     "tracefs lists this kernel's");
}

bool tracepoint_find(const char *subsystem, const char *name, uint64_t *id, struct error *err)
{
    AUTO_CLOSE events_fd = open_events(err);
    if (events_fd < 0)
        return false;
    AUTO_FREE char *path = string_format("%s/%s/id", subsystem, name);
    AUTO_CLOSE fd = openat(events_fd, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES ? explain_denial(err)
                               : explain_unknown(events_fd, subsystem, name, err);
    char text[32] = "";
    if (read(fd, text, sizeof text - 1) <= 0)
        return error_errno(err, "reading %s in tracefs", path);
    *id = strtoull(text, NULL, 10);
    return true;
}

/* A field's line reads "field:TYPE NAME; offset:N; size:N; ...", with tabs between the parts. */
bool tracepoint_find_field(const char *path, const char *name, struct raw_field *field,
                           struct error *err)
{
    AUTO_CLOSE events_fd = open_events(err);
    if (events_fd < 0)
        return false;
    AUTO_FREE char *format_path = string_format("%s/format", path);
    AUTO_CLOSE fd = openat(events_fd, format_path, O_RDONLY | O_CLOEXEC);
    char text[4096] = "";
    if (fd < 0 || read(fd, text, sizeof text - 1) <= 0)
        return error_errno(err, "reading %s in tracefs", format_path);
    AUTO_FREE char *label = string_format(" %s;\toffset:", name);
    char *rest = strstr(text, label);
    field->offset = rest ? (uint32_t)strtoul(rest + strlen(label), &rest, 10) : 0;
    const char *size = rest ? text_after(rest, ";\tsize:") : NULL;
    field->size = size ? (uint32_t)strtoul(size, NULL, 10) : 0;
    return field->size == 4 || field->size == 8 ||
           error_set(err, ERROR_SYSTEM, "the tracepoint %s has no number named %s", path, name);
}
