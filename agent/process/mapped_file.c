/* A mapping record names its file by path, device, inode and the inode's generation. It could carry
 * a build-id instead, but asking for that breaks other users of perf events; see docs/agent.md.
 *
 * The agent reads a record some time after the kernel wrote it. By then the path may lead to
 * another file, the inode number may have been reused, or the file may have been overwritten. So a
 * file is accepted only if it has the record's numbers and has not changed since the record's time.
 *
 * On overlayfs and btrfs, stat reports other numbers than a mapping record does, and which ones
 * depends on the kernel's version. stat does not report the generation at all. Where that matters,
 * the agent maps the file itself, and compares the record that the kernel writes for that. */
#include "agent/process/mapped_file.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "agent/process/proc_maps.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

/* File times come from a clock that moves once a timer tick, so they can be this much too early. */
#define FILE_TIME_LAG_NS (10 * NS_PER_MS)
/* Some file systems keep only whole seconds, and FAT only every other one. */
#define COARSE_FILE_TIME_LAG_NS (2 * NS_PER_S)
#define RING_DATA_BYTES (8 * KIB) /* Enough for a record with the longest path. */

/* Says how a path is related to the process. */
enum route {
    ROUTE_MAPPED_NOW, /* It leads to a file that the process has mapped now. */
    ROUTE_ITS_ROOT,   /* It is the recorded path in the process's root directory. */
    ROUTE_OTHER_ROOT, /* It is the recorded path in the root directory of another process. */
};

static const struct perf_event_attr own_mappings_attr = {.size = sizeof own_mappings_attr,
                                                         .type = PERF_TYPE_SOFTWARE,
                                                         .config = PERF_COUNT_SW_DUMMY,
                                                         .disabled = true,
                                                         .exclude_kernel = true,
                                                         .exclude_hv = true,
                                                         .mmap_data = true,
                                                         .mmap2 = true};

static size_t ring_data_bytes(void)
{
    return MAX(RING_DATA_BYTES, (size_t)getpagesize());
}

void file_finder_deinit(struct file_finder *finder)
{
    if (!finder->ring)
        return;
    munmap(TAKE(finder->ring), (size_t)getpagesize() + ring_data_bytes());
    file_close(&finder->fd);
}

static bool watch_this_thread(struct file_finder *finder)
{
    pid_t tid = gettid();
    if (finder->ring && finder->tid == tid)
        return true;
    file_finder_deinit(finder);
    struct perf_event_attr attr = own_mappings_attr;
    AUTO_CLOSE fd = (int)syscall(SYS_perf_event_open, &attr, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
    void *ring = mmap(NULL, (size_t)getpagesize() + ring_data_bytes(), PROT_READ | PROT_WRITE,
                      MAP_SHARED, fd, 0);
    if (ring == MAP_FAILED)
        return false;
    *finder = (struct file_finder){ring, file_take(&fd), tid};
    return true;
}

/* Maps the file, and fills in the numbers by which the kernel's record of that identifies it. */
static bool ask_kernel(struct file_finder *finder, int fd, const struct stat *file,
                       struct record_mapping *out)
{
    if (!watch_this_thread(finder))
        return false;
    size_t block_bytes = (size_t)file->st_blksize; /* hugetlbfs unmaps only whole huge pages. */
    ioctl(finder->fd, PERF_EVENT_IOC_ENABLE, 0);
    void *memory = mmap(NULL, block_bytes, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    ioctl(finder->fd, PERF_EVENT_IOC_DISABLE, 0);
    if (memory != MAP_FAILED)
        munmap(memory, block_bytes);

    struct perf_event_mmap_page *ring = finder->ring;
    const uint8_t *data = (const uint8_t *)ring + getpagesize();
    uint8_t bytes[RING_DATA_BYTES];
    size_t size = MIN(ring->data_head - ring->data_tail, sizeof bytes);
    size_t mask = ring_data_bytes() - 1;
    for (size_t i = 0; i < size; i++)
        bytes[i] = data[(ring->data_tail + i) & mask];
    ring->data_tail = ring->data_head;
    struct record record;
    if (!record_parse(&own_mappings_attr, cursor_over(bytes, size), &record) ||
        record.type != PERF_RECORD_MMAP || record.mapping.start != (uintptr_t)memory)
        return false;
    *out = (struct record_mapping){.device = record.mapping.device,
                                   .inode = record.mapping.inode,
                                   .inode_generation = record.mapping.inode_generation};
    return true;
}

/* Returns whether a file time is later than margin_ns before the mapping was made. A time in the
 * future comes from another clock, and proves nothing. */
static bool is_after_mapping(struct timespec time, const struct record_mapping *mapping,
                             int64_t margin_ns)
{
    int64_t now_ns = clock_read_ns(CLOCK_REALTIME);
    if (mapping->time_ns == 0 || time.tv_sec < 0 || time.tv_sec > now_ns / NS_PER_S)
        return false;
    int64_t age_ns = now_ns - (time.tv_sec * NS_PER_S + time.tv_nsec);
    int64_t mapping_age_ns = clock_read_ns(CLOCK_MONOTONIC) - (int64_t)mapping->time_ns;
    return age_ns >= 0 && age_ns < mapping_age_ns + margin_ns;
}

/* Returns whether the file's ctime leaves it open that the file changed after it was mapped. */
static bool may_have_changed(const struct stat *file, const struct record_mapping *mapping,
                             int64_t margin_ns)
{
    return is_after_mapping(file->st_ctim, mapping,
                            file->st_ctim.tv_nsec ? margin_ns : COARSE_FILE_TIME_LAG_NS);
}

uint64_t mapped_file_device(dev_t device)
{
    return (uint64_t)minor(device) << 32 | major(device);
}

static bool has_recorded_numbers(const struct stat *file, const struct record_mapping *mapping)
{
    return mapped_file_device(file->st_dev) == mapping->device && file->st_ino == mapping->inode;
}

bool mapped_file_stamp(uint32_t tid, const struct record_mapping *mapping, struct map_key *out)
{
    struct stat file;
    if (mapping->inode == 0 || mapping->is_deleted)
        return false;
    AUTO_FREE char *in_its_root = string_format("/proc/%u/root%s", tid, mapping->path);
    bool is_found = stat(in_its_root, &file) == 0
                        ? file.st_ino == mapping->inode
                        : stat(mapping->path, &file) == 0 && has_recorded_numbers(&file, mapping);
    if (!is_found)
        return false;
    uint64_t facts[] = {mapping->device,
                        mapping->inode,
                        mapping->inode_generation,
                        mapping->file_offset,
                        file.st_dev,
                        (uint64_t)file.st_ctim.tv_sec,
                        (uint64_t)file.st_ctim.tv_nsec};
    *out = map_key_of_bytes(facts, sizeof facts);
    return !may_have_changed(&file, mapping, FILE_TIME_LAG_NS);
}

/* Returns whether the file is on overlayfs or btrfs, where stat makes up a device number. */
static bool has_virtual_device(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 &&
           (system.f_type == OVERLAYFS_SUPER_MAGIC || system.f_type == BTRFS_SUPER_MAGIC);
}

static bool has_same_inode(struct file_finder *finder, int fd, const struct stat *file,
                           const struct record_mapping *mapping, enum route route)
{
    bool has_same_numbers = has_recorded_numbers(file, mapping);
    if (has_same_numbers && !may_have_changed(file, mapping, FILE_TIME_LAG_NS))
        return true;
    /* A mapping from /proc has no generation, and needs none, because its inode is still in use. */
    bool is_from_proc = mapping->time_ns == 0;
    bool is_likely = has_same_numbers || (file->st_ino == mapping->inode &&
                                          route != ROUTE_OTHER_ROOT && has_virtual_device(fd));
    struct record_mapping own;
    if ((is_from_proc && is_likely) || !ask_kernel(finder, fd, file, &own))
        return is_likely;
    return own.device == mapping->device && own.inode == mapping->inode &&
           (is_from_proc || own.inode_generation == mapping->inode_generation);
}

struct search {
    struct file_finder *finder;
    uint32_t tid;
    const struct record_mapping *mapping;
    file_check *check;
    void *context;
    int fd; /* The file that was found, or -1. */
};

static bool is_still_mapped(const struct search *search)
{
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, search->tid, false);
    const struct record_mapping *mapping = search->mapping;
    ARRAY_EACH (current, maps.list)
        if (current->inode == mapping->inode && current->start < mapping->end &&
            mapping->start < current->end)
            return true;
    return false;
}

/* Programs can set a file's mtime, but not its ctime. However, ctime also moves when a file is
 * deleted or linked, which is no reason to refuse a file that is still mapped. Nor is writing to a
 * file that holds generated code. */
static bool is_unchanged(const struct search *search, int fd, const struct stat *file,
                         enum route route)
{
    if (!may_have_changed(file, search->mapping, 0))
        return true;
    bool is_mapped =
        route == ROUTE_MAPPED_NOW || (route == ROUTE_ITS_ROOT && is_still_mapped(search));
    return is_mapped &&
           !(is_after_mapping(file->st_mtim, search->mapping, 0) && binary_id_is_elf(fd));
}

/* Takes ownership of path. */
static bool try_path(struct search *search, enum route route, char *path)
{
    AUTO_CLOSE fd = file_open_regular(path);
    free(path);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0 ||
        !has_same_inode(search->finder, fd, &file, search->mapping, route) ||
        !is_unchanged(search, fd, &file, route) || !search->check(search->context, fd))
        return false;
    search->fd = file_take(&fd);
    return true;
}

int file_finder_open(struct file_finder *finder, uint32_t tid, const struct record_mapping *mapping,
                     file_check *check, void *context)
{
    struct search search = {finder, tid, mapping, check, context, .fd = -1};
    /* map_files reaches any mapped file, but needs privilege. */
    if (try_path(&search, ROUTE_MAPPED_NOW,
                 string_format("/proc/%u/map_files/%" PRIx64 "-%" PRIx64, tid, mapping->start,
                               mapping->end)) ||
        try_path(&search, ROUTE_ITS_ROOT, string_format("/proc/%u/root%s", tid, mapping->path)) ||
        try_path(&search, ROUTE_MAPPED_NOW, string_format("/proc/%u/exe", tid)))
        return search.fd;
    /* The process has probably exited. If it ran in a container, so does one of its ancestors. */
    for (size_t i = 0; i < COUNT_OF(mapping->ancestors) && mapping->ancestors[i]; i++)
        if (try_path(&search, ROUTE_OTHER_ROOT,
                     string_format("/proc/%u/root%s", mapping->ancestors[i], mapping->path)))
            return search.fd;
    try_path(&search, ROUTE_OTHER_ROOT, string_copy(mapping->path));
    return search.fd;
}
