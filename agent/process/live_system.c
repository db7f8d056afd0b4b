#include "agent/process/live_system.h"

#include <envz.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "agent/process/cgroup.h"
#include "agent/process/code_copies.h"
#include "agent/process/kernel.h"
#include "agent/process/procfs.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

#define MAX_PROC_FILE_BYTES (16 * MIB)
#define MAX_VDSO_BYTES MIB

struct live_system {
    struct system interface; /* Must be first, because live_of casts it to this struct. */
    struct binaries *binaries;
    const struct labels *environment_labels;
    struct kernel_map kernel;
    struct file_finder finder;
    int vdso_fds[2]; /* Copies of the vDSO, for native processes and for 32-bit ones. */

    /* The results of read_process and read_wait point into these fields. */
    ARRAY(struct thread_snapshot) threads;
    struct proc_maps mappings;
    char exe[PATH_MAX];
    struct buffer stack;
};

static struct live_system *live_of(struct system *system)
{
    return (struct live_system *)system;
}

static bool read_proc_file(uint32_t tid, const char *name, struct buffer *out)
{
    AUTO_FREE char *path = string_format("/proc/%u/%s", tid, name);
    struct error ignored;
    return file_read(path, MAX_PROC_FILE_BYTES, out, &ignored);
}

/* A main thread that has exited shows no mappings, so they are read through a live thread. */
static bool read_process(struct system *system, uint32_t pid, struct process_snapshot *out)
{
    struct live_system *live = live_of(system);
    SCOPED(pids) tids = {0};
    procfs_list_threads(pid, &tids);
    uint32_t reader_tid = 0;
    live->threads.count = 0;
    ARRAY_EACH (tid, tids.list) {
        struct task_status status;
        if (!procfs_read_task(pid, *tid, &status))
            continue;
        struct thread_snapshot thread = {.tid = *tid, .has_exited = status.has_exited};
        snprintf(thread.name, sizeof thread.name, "%s", status.name);
        ARRAY_PUSH(live->threads, thread);
        if (!reader_tid && !status.has_exited)
            reader_tid = *tid;
    }
    if (live->threads.count == 0)
        return false;
    proc_maps_read(&live->mappings, reader_tid, false);
    AUTO_FREE char *link = string_format("/proc/%u/exe", reader_tid);
    ssize_t length = readlink(link, live->exe, sizeof live->exe - 1);
    live->exe[MAX(length, 0)] = '\0';
    procfs_remove_deleted_mark(live->exe);
    const char *exe = length > 0 ? live->exe : NULL;
    code_copies_add_originals(&live->finder, reader_tid, exe, &live->mappings);
    *out = (struct process_snapshot){.exe = exe,
                                     .threads = live->threads.items,
                                     .thread_count = live->threads.count,
                                     .mappings = live->mappings.list.items,
                                     .mapping_count = live->mappings.list.count,
                                     .reader_tid = reader_tid};
    return true;
}

static bool is_running(struct system *system, uint32_t tid)
{
    (void)system;
    return kill((pid_t)tid, 0) == 0 || errno != ESRCH;
}

static char *read_cgroup(uint32_t tid)
{
    SCOPED_BUFFER text = {0};
    return read_proc_file(tid, "cgroup", &text) ? cgroup_choose(buffer_string(&text)) : NULL;
}

static bool read_labels(struct system *system, uint32_t tid, struct labels *out)
{
    const struct labels *wanted = live_of(system)->environment_labels;
    SCOPED_BUFFER environment = {0};
    /* /proc/PID/environ is also empty during an exec and after an exit. So an empty file is
     * believed only if the process had a program both before and after the read. */
    bool had_program = procfs_has_program(tid);
    if (!read_proc_file(tid, "environ", &environment) ||
        (environment.size == 0 && !(had_program && procfs_has_program(tid))))
        return false;
    ARRAY_EACH (label, wanted->list) {
        const char *value = envz_get(buffer_string(&environment), environment.size, label->value);
        if (!value)
            continue;
        /* Any process can set the variable, and the collector rejects a whole batch if a label is
         * too long, so the value is cut. The collector may escape one byte as four. */
        size_t room = WIRE_MAX_LABEL_BYTES / 4 - MIN(strlen(label->key), WIRE_MAX_LABEL_BYTES / 4);
        AUTO_FREE char *cut = string_copy_n(value, strnlen(value, room));
        labels_set(out, label->key, cut);
    }
    return true;
}

/* Returns a temporary file with a copy of a process's vDSO, which has no file of its own, or -1. */
static int copy_vdso(uint32_t tid, uint64_t start, uint64_t end)
{
    AUTO_FREE char *path = string_format("/proc/%u/mem", tid);
    AUTO_CLOSE memory = open(path, O_RDONLY | O_CLOEXEC);
    size_t size = MIN(end - start, MAX_VDSO_BYTES);
    AUTO_FREE uint8_t *image = memory_zeroed(size, 1);
    /* An agent with file capabilities may not open its own /proc/PID/mem. */
    if (tid == (uint32_t)getpid())
        memcpy(image, (const void *)(uintptr_t)start, size);
    else if (!file_read_at(memory, image, size, start))
        return -1;
    AUTO_CLOSE fd = memfd_create("vdso", MFD_CLOEXEC);
    return fd >= 0 && file_write_all(fd, image, size) && binary_id_is_elf(fd) ? file_take(&fd) : -1;
}

static int open_mapped(struct system *system, uint32_t tid, const struct record_mapping *mapping,
                       file_check *check, void *context)
{
    if (strcmp(mapping->path, "[vdso]") == 0) {
        bool is_compat = sizeof(void *) == 8 && mapping->end <= UINT32_MAX;
        int *copy = &live_of(system)->vdso_fds[is_compat];
        if (is_compat && *copy < 0)
            *copy = copy_vdso(tid, mapping->start, mapping->end);
        AUTO_CLOSE fd = fcntl(*copy, F_DUPFD_CLOEXEC, 0);
        return fd >= 0 && check(context, fd) ? file_take(&fd) : -1;
    }
    return file_finder_open(&live_of(system)->finder, tid, mapping, check, context);
}

static struct binary *find_kernel_code(struct system *system, uint64_t runtime_addr,
                                       uint64_t *offset)
{
    return kernel_map_find(&live_of(system)->kernel, runtime_addr, offset);
}

/* Removes the last word from the line and returns its numeric value, or 0. */
static uint64_t take_last_number(char *line)
{
    char *space = line ? strrchr(line, ' ') : NULL;
    if (!space)
        return 0;
    *space = '\0';
    return strtoull(space + 1, NULL, 0);
}

/* Reads the state of a thread, and its stack if it is blocked, without stopping the thread. */
static void read_wait(struct system *system, uint32_t pid, uint32_t tid, size_t stack_bytes,
                      struct wait_snapshot *out)
{
    AUTO_FREE char *counts = file_read_line("/proc/%u/task/%u/schedstat", pid, tid);
    *out = (struct wait_snapshot){.run_count = take_last_number(counts)};
    struct task_status status;
    bool is_alive = procfs_read_task(pid, tid, &status) && !status.has_exited;
    if (is_alive && status.state == 'R') {
        out->state = THREAD_STATE_RUNNABLE;
    } else if (is_alive) {
        out->state = status.state == 'D' ? THREAD_STATE_IO : THREAD_STATE_SLEEP;
        /* The line ends with sp and pc, even if the thread is blocked outside a system call. */
        AUTO_FREE char *call = file_read_line("/proc/%u/task/%u/syscall", pid, tid);
        out->pc = take_last_number(call);
        out->sp = take_last_number(call);
    }
    if (out->pc && stack_bytes > 0) {
        /* Like the stack copy in a perf sample, this copy ends at the first unreadable page. */
        struct iovec to = {buffer_reserve(&live_of(system)->stack, stack_bytes), stack_bytes};
        struct iovec from = {map_pointer(out->sp), stack_bytes};
        ssize_t copied = process_vm_readv((pid_t)tid, &to, 1, &from, 1, 0);
        out->stack = cursor_over(to.iov_base, (size_t)MAX(copied, 0));
    }
    out->time_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
}

struct live_system *live_system_create(struct binaries *binaries,
                                       const struct labels *environment_labels)
{
    struct live_system *live = NEW(struct live_system);
    live->interface = (struct system){
        .read_process = read_process,
        .is_running = is_running,
        .read_wait = read_wait,
        .read_cgroup = read_cgroup,
        .read_labels = environment_labels->list.count ? read_labels : NULL,
        .open_mapped = open_mapped,
        .stamp_mapped = mapped_file_stamp,
        .find_copied_code = code_copies_compare,
        .list_anonymous_code = code_copies_list_anonymous,
        .find_kernel_code = find_kernel_code,
        .list_kernel_functions = kernel_list_functions,
    };
    live->binaries = binaries;
    live->environment_labels = environment_labels;
    live->vdso_fds[0] = live->vdso_fds[1] = -1;
    proc_maps_read(&live->mappings, (uint32_t)getpid(), false);
    ARRAY_EACH (mapping, live->mappings.list)
        if (strcmp(mapping->path, "[vdso]") == 0)
            live->vdso_fds[0] = copy_vdso((uint32_t)getpid(), mapping->start, mapping->end);
    return live;
}

void live_system_destroy(struct live_system *live)
{
    if (!live)
        return;
    kernel_map_deinit(&live->kernel);
    file_finder_deinit(&live->finder);
    file_close(&live->vdso_fds[0]);
    file_close(&live->vdso_fds[1]);
    proc_maps_deinit(&live->mappings);
    ARRAY_FREE(live->threads);
    buffer_deinit(&live->stack);
    free(live);
}

struct system *live_system_interface(struct live_system *live)
{
    return &live->interface;
}

bool live_system_map_kernel(struct live_system *live)
{
    return kernel_map_init(&live->kernel, live->binaries);
}
