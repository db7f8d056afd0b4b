#include "agent/process/held_files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

#define MAX_OPEN_FILES 256
#define MAX_DELETED_BYTES (256 * MIB)
/* A collector that is reachable requests a file well within this time. */
#define DELETED_GRACE_MS 120000

struct map_key held_file_version(int fd)
{
    struct stat file = {0};
    fstat(fd, &file);
    uint64_t facts[] = {file.st_dev, file.st_ino, (uint64_t)file.st_size,
                        (uint64_t)file.st_mtim.tv_sec, (uint64_t)file.st_mtim.tv_nsec};
    return map_key_of_bytes(facts, sizeof facts);
}

static bool is_same_version(const struct held_file *file, int fd)
{
    struct map_key version = held_file_version(fd);
    return version.high == file->version.high && version.low == file->version.low;
}

/* Returns a new descriptor for the same, unchanged file, or -1. */
static int open_again(const struct held_file *file)
{
    if (!file->path)
        return -1;
    AUTO_FREE char *in_its_root = string_format("/proc/%u/root%s", file->tid, file->path);
    AUTO_FREE char *by_address =
        string_format("/proc/%u/map_files/%" PRIx64 "-%" PRIx64, file->tid, file->start, file->end);
    AUTO_FREE char *as_its_exe = string_format("/proc/%u/exe", file->tid);
    const char *places[] = {file->path, in_its_root, by_address, as_its_exe};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        AUTO_CLOSE fd = file_open_regular(places[i]);
        if (fd >= 0 && is_same_version(file, fd))
            return file_take(&fd);
    }
    return -1;
}

static bool can_open_again(const struct held_file *file)
{
    AUTO_CLOSE fd = open_again(file);
    return fd >= 0;
}

static void close_at(struct held_files *files, size_t position)
{
    struct held_file **slot = &files->open.items[position];
    file_close(&(*slot)->part.fd);
    (*slot)->is_open = false;
    files->open.count--;
    memmove(slot, slot + 1, (files->open.count - position) * sizeof *slot);
}

/* Closes a file, even if that loses it. It may still turn up in another process's mapping. */
static void give_up(struct held_files *files, size_t position)
{
    struct held_file *file = files->open.items[position];
    close_at(files, position);
    if (can_open_again(file))
        return;
    if (file->is_wanted && !files->has_warned)
        log_warning(
            "too many deleted binaries wait for the collector, so %s and others are let go; "
            "any that it lacks will have no names until they are added with `farstack "
            "debuginfo add`",
            file->path ? file->path : "a list of symbols");
    files->has_warned |= file->is_wanted;
    free(TAKE(file->path));
}

/* The agent's copy of the vDSO takes no disk space, and every process needs it. */
static bool is_vdso(const struct held_file *file)
{
    return file->path && strcmp(file->path, "[vdso]") == 0;
}

/* Closes a quarter of the files at once, because finding those that are safe to close takes some
 * system calls for each. */
static void make_room(struct held_files *files)
{
    size_t limit = MIN(file_limit() / 8, MAX_OPEN_FILES), target = limit / 4 * 3;
    if (files->open.count < limit)
        return;
    for (size_t i = 0; i < files->open.count && files->open.count > target;)
        if (can_open_again(files->open.items[i]))
            close_at(files, i);
        else
            i++;
    /* The newest files may not have been sampled yet, so they are not taken for unwanted. */
    for (size_t i = 0; i + limit / 4 < files->open.count && files->open.count > target;)
        if (!files->open.items[i]->is_wanted)
            give_up(files, i);
        else
            i++;
    for (size_t i = 0; i < files->open.count && files->open.count > target;)
        if (!is_vdso(files->open.items[i]))
            give_up(files, i);
        else
            i++;
}

void held_files_close(struct held_files *files, struct held_file *file)
{
    for (size_t i = 0; file->is_open && i < files->open.count; i++)
        if (files->open.items[i] == file)
            close_at(files, i);
}

void held_files_remove(struct held_files *files, struct held_file *file)
{
    held_files_close(files, file);
    free(TAKE(file->path));
}

void held_files_add(struct held_files *files, struct held_file *file, struct file_part part,
                    struct map_key version)
{
    held_files_remove(files, file);
    make_room(files);
    file->is_open = true;
    file->part = part;
    file->version = version;
    file->opened_ms = clock_monotonic_ms();
    ARRAY_PUSH(files->open, file);
}

void held_file_set_mapping(struct held_file *file, uint32_t tid,
                           const struct record_mapping *mapping)
{
    if (!file->path || strcmp(file->path, mapping->path) != 0) {
        free(file->path);
        file->path = string_copy(mapping->path);
    }
    file->tid = tid;
    file->start = mapping->start;
    file->end = mapping->end;
}

void held_files_limit_deleted(struct held_files *files, int64_t now_ms)
{
    uint64_t deleted_bytes = 0;
    for (size_t i = files->open.count; i-- > 0;) {
        struct stat file;
        if (now_ms - files->open.items[i]->opened_ms < DELETED_GRACE_MS ||
            fstat(files->open.items[i]->part.fd, &file) != 0 || file.st_nlink > 0)
            continue;
        if (deleted_bytes + (uint64_t)file.st_size > MAX_DELETED_BYTES)
            give_up(files, i);
        else
            deleted_bytes += (uint64_t)file.st_size;
    }
}

bool held_file_is_intact(const struct held_file *file)
{
    return file->is_open && is_same_version(file, file->part.fd);
}

struct file_part held_file_open(const struct held_file *file, bool *is_changed)
{
    struct file_part part = file->part;
    part.fd = file->is_open ? fcntl(part.fd, F_DUPFD_CLOEXEC, 0) : open_again(file);
    *is_changed = part.fd >= 0 && !is_same_version(file, part.fd);
    return part;
}
