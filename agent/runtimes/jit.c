/* The agent may run as root, while the process may belong to any user and run in a container. So a
 * perf map is opened only within the process's own root directory, and a file is read only if the
 * process's user owns it. */
#include "agent/runtimes/jit.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/openat2.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/process/procfs.h"
#include "agent/runtimes/python_trampolines.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

/* The sampler thread must return to its rings soon, so it reads only this much of a perf map or
 * jitdump at a time. Addresses that it misses are named when a batch is closed. */
#define READ_BYTES_FOR_SAMPLE (4 * MIB)
#define READ_BYTES_FOR_LATE_NAMES (32 * MIB)

enum {
    MAX_RUNTIMES =
        4096, /* Each takes up to three descriptors, so a low limit on those lowers it. */
    MAX_UNNAMED = 1 << 17,   /* Addresses without a name, in all processes together. */
    MAX_FUNCTIONS = 1 << 20, /* In all processes together. */
    /* A process is kept this long after it exits, because its samples may still be in the rings. */
    ENDED_GRACE_MS = 2000,
    /* A process in which this many addresses were not Python trampolines, and none was, has none.
     */
    MAX_TRAMPOLINE_MISSES = 64,
};

/* A process that has generated code. */
struct runtime {
    uint32_t pid;
    uint64_t instance; /* A copy of process.instance, or 0 until the process is sampled. */
    bool has_owner;    /* read_owner has filled in the next four fields. */
    int tmp_fd;        /* Its /tmp, which stays usable after it exits; -1 if it has none. */
    uint32_t own_pid;  /* The pid that it sees in its own PID namespace. */
    uid_t uid;
    int64_t started_s;   /* Its start in Unix time. Older files belong to an earlier process. */
    uint64_t dump_inode; /* The inode of the jitdump that it mapped last. */
    struct jit_file files[JIT_FORMAT_COUNT];
    uint64_t read_ns; /* When the files were last read. */
    int64_t ended_ms; /* When it was found to have exited, or 0. */

    struct binary *memory; /* Stands for the process's anonymous memory in batches. */
    /* The addresses in that memory that were sent without a name, and when each was first seen. */
    struct map unnamed;
    bool has_new_unnamed; /* The open batch has such an address too. */
    bool has_trampolines;
    unsigned trampoline_misses;
};

/* Reads the last number on a line of /proc/PID/status. On the "NStgid" line that is the pid in the
 * innermost namespace, and on the "Uid" line it is the uid for file access. */
static bool read_last_number(const char *status, const char *label, uint32_t *number)
{
    const char *line = strstr(status, label);
    const char *tab = line ? memrchr(line, '\t', strcspn(line + 1, "\n") + 1) : NULL;
    if (tab)
        *number = (uint32_t)strtoul(tab, NULL, 10);
    return tab != NULL;
}

/* Opens the process's /tmp without following a symbolic link out of the process's root. */
static int open_tmp(uint32_t tid)
{
    AUTO_FREE char *path = string_format("/proc/%u/root", tid);
    AUTO_CLOSE root = open(path, O_PATH | O_CLOEXEC);
    if (root < 0)
        return -1;
    struct open_how how = {.flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
                           .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
    int fd = (int)syscall(__NR_openat2, root, "tmp", &how, sizeof how);
    return fd >= 0 ? fd : openat(root, "tmp", (int)how.flags | O_NOFOLLOW);
}

/* Reads the process's user and /tmp through one of its threads, if the agent can still see it. This
 * is repeated, because a process may change its user or root after it begins to generate code. */
static void read_owner(struct runtime *runtime, uint32_t tid)
{
    SCOPED_BUFFER status = {0};
    struct error ignored;
    AUTO_FREE char *path = string_format("/proc/%u/task/%u/status", runtime->pid, tid);
    if (!file_read(path, 256 * KIB, &status, &ignored) ||
        !read_last_number(buffer_string(&status), "\nUid:", &runtime->uid))
        return;
    if (!read_last_number(buffer_string(&status), "\nNStgid:", &runtime->own_pid))
        runtime->own_pid = runtime->pid;
    runtime->started_s = procfs_start_time(runtime->pid);
    runtime->has_owner = true;
    int tmp_fd = open_tmp(tid);
    if (tmp_fd >= 0) {
        file_close(&runtime->tmp_fd);
        runtime->tmp_fd = tmp_fd;
    }
}

/* Returns the file's inode if the process can have written the file, and otherwise 0. */
static uint64_t owned_inode(const struct runtime *runtime, int fd)
{
    struct stat file;
    bool is_owned = runtime->has_owner && fstat(fd, &file) == 0 && S_ISREG(file.st_mode) &&
                    file.st_uid == runtime->uid && file.st_mtime >= runtime->started_s;
    return is_owned ? file.st_ino : 0;
}

/* Opens the process's /tmp/perf-PID.map. Returns -1 if the process owns no such file, or if we
 * already have that file open. */
static int open_new_map(const struct runtime *runtime)
{
    char name[32];
    snprintf(name, sizeof name, "perf-%u.map", runtime->own_pid);
    AUTO_CLOSE path_fd = openat(runtime->tmp_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    uint64_t inode = path_fd < 0 ? 0 : owned_inode(runtime, path_fd);
    int current_fd = runtime->files[JIT_PERF_MAP].fd;
    struct stat current;
    if (!inode || (current_fd >= 0 && fstat(current_fd, &current) == 0 && current.st_ino == inode))
        return -1;
    return file_reopen_regular(path_fd);
}

static void clear_unnamed(struct jit *jit, struct runtime *runtime)
{
    jit->unnamed_count -= runtime->unnamed.count;
    map_deinit(&runtime->unnamed);
    binary_release(TAKE(runtime->memory));
}

static void free_runtime(struct jit *jit, struct runtime *runtime)
{
    clear_unnamed(jit, runtime);
    for (int format = 0; format < JIT_FORMAT_COUNT; format++)
        jit_file_deinit(&runtime->files[format]);
    file_close(&runtime->tmp_fd);
    free(runtime);
}

void jit_deinit(struct jit *jit)
{
    MAP_EACH (entry, &jit->runtimes)
        free_runtime(jit, map_pointer(entry->value));
    map_deinit(&jit->runtimes);
}

static struct runtime *require_runtime(struct jit *jit, uint32_t pid, uint32_t tid)
{
    struct runtime *runtime = map_get_pointer(&jit->runtimes, MAP_KEY(0, pid));
    if (runtime || jit->runtimes.count >= MIN(MAX_RUNTIMES, file_limit() / 8))
        return runtime;
    runtime = NEW(struct runtime);
    *runtime = (struct runtime){.pid = pid, .tmp_fd = -1};
    for (int format = 0; format < JIT_FORMAT_COUNT; format++)
        jit_file_init(&runtime->files[format], format, -1);
    read_owner(runtime, tid);
    map_put_pointer(&jit->runtimes, MAP_KEY(0, pid), runtime);
    return runtime;
}

static void replace_file(struct runtime *runtime, enum jit_format format, int fd)
{
    if (fd < 0)
        return;
    jit_file_deinit(&runtime->files[format]);
    jit_file_init(&runtime->files[format], format, fd);
    runtime->read_ns = 0;
}

/* Returns whether fd is the jitdump that the process mapped, by whichever path it was opened. */
static bool is_dump(void *context, int fd)
{
    const struct runtime *runtime = context;
    return runtime->dump_inode && owned_inode(runtime, fd) == runtime->dump_inode;
}

void jit_note_mapping(struct jit *jit, uint32_t pid, uint32_t tid,
                      const struct record_mapping *mapping)
{
    /* A runtime maps its jitdump as executable only so that profilers get a record of the file. */
    bool marks_dump = text_starts_with(text_basename(mapping->path), "jit-") &&
                      text_ends_with(mapping->path, ".dump");
    if (!marks_dump && !text_starts_with(mapping->path, "//anon"))
        return;
    struct runtime *runtime = require_runtime(jit, pid, tid);
    if (!runtime || !marks_dump)
        return;
    read_owner(runtime, tid);
    runtime->dump_inode = mapping->inode;
    replace_file(runtime, JIT_DUMP,
                 jit->system->open_mapped(jit->system, tid, mapping, is_dump, runtime));
}

static void read_files(struct runtime *runtime, uint64_t until_ns, size_t max_bytes)
{
    replace_file(runtime, JIT_PERF_MAP, open_new_map(runtime));
    runtime->read_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    for (int format = 0; format < JIT_FORMAT_COUNT; format++)
        jit_file_read(&runtime->files[format], until_ns, runtime->read_ns, max_bytes);
}

static bool find_code(struct runtime *runtime, const struct jit_address *address,
                      struct jit_code *code)
{
    static const enum jit_format best_first[] = {JIT_DUMP, JIT_PERF_MAP};
    for (size_t i = 0; i < COUNT_OF(best_first); i++) {
        if (!jit_file_find(&runtime->files[best_first[i]], address->runtime_addr,
                           address->is_return, address->time_ns, code))
            continue;
        if (code->eh_frame.left == 0 && python_trampoline_is_named(code, address->runtime_addr))
            python_trampoline_set_table(code);
        return true;
    }
    return false;
}

/* Ties the JIT state of a pid to the process that has the pid now. After an exec or a reuse of the
 * pid, this drops the previous program's state, but keeps a jitdump that can be the new one's. */
static void attach_instance(struct jit *jit, struct runtime *runtime, uint64_t instance)
{
    if (runtime->instance) {
        clear_unnamed(jit, runtime);
        read_owner(runtime, runtime->pid);
        jit_file_deinit(&runtime->files[JIT_PERF_MAP]);
        if (!owned_inode(runtime, runtime->files[JIT_DUMP].fd))
            jit_file_deinit(&runtime->files[JIT_DUMP]);
        runtime->read_ns = 0;
        runtime->ended_ms = 0;
        runtime->has_trampolines = false;
        runtime->trampoline_misses = 0;
    }
    runtime->instance = instance;
    /* A jitdump that was mapped before sampling began has no record, so it is looked for here. */
    struct process_snapshot snapshot;
    if (runtime->files[JIT_DUMP].fd < 0 && jit->system->read_process &&
        jit->system->read_process(jit->system, runtime->pid, &snapshot))
        for (size_t i = 0; i < snapshot.mapping_count; i++)
            jit_note_mapping(jit, runtime->pid, snapshot.reader_tid, &snapshot.mappings[i]);
}

bool jit_find(struct jit *jit, const struct jit_address *address, struct jit_code *code)
{
    struct runtime *runtime = require_runtime(jit, address->pid, address->pid);
    if (!runtime)
        return false;
    if (runtime->instance != address->instance)
        attach_instance(jit, runtime, address->instance);
    /* The perf map and jitdump are read again only for a sample that is newer than the last read,
     * which happens once per pass over the rings, or newer than the first unread jitdump record. */
    uint64_t next_ns = runtime->files[JIT_DUMP].next_ns, time_ns = address->time_ns;
    if (time_ns > runtime->read_ns || (next_ns && time_ns >= next_ns))
        read_files(runtime, time_ns, READ_BYTES_FOR_SAMPLE);
    bool is_found = find_code(runtime, address, code);
    runtime->has_new_unnamed |= !is_found;
    return is_found;
}

bool jit_is_trampoline(struct jit *jit, const struct jit_address *address)
{
    struct runtime *runtime = map_get_pointer(&jit->runtimes, MAP_KEY(0, address->pid));
    if (!runtime || (runtime->files[JIT_DUMP].fd < 0 && runtime->files[JIT_PERF_MAP].fd < 0) ||
        (!runtime->has_trampolines && runtime->trampoline_misses >= MAX_TRAMPOLINE_MISSES))
        return false;
    bool is_trampoline = python_trampoline_is_in_memory(address->pid, address->runtime_addr);
    runtime->has_trampolines |= is_trampoline;
    runtime->trampoline_misses += !is_trampoline;
    return is_trampoline;
}

bool jit_find_late(struct jit *jit, const struct jit_address *address, struct jit_code *code,
                   struct binary **memory)
{
    *memory = NULL;
    struct runtime *runtime = map_get_pointer(&jit->runtimes, MAP_KEY(0, address->pid));
    if (!runtime || runtime->instance != address->instance)
        return false;
    if (find_code(runtime, address, code))
        return true;
    if (!runtime->memory)
        runtime->memory = binaries_for_memory(jit->binaries);
    struct map_key key = MAP_KEY(0, address->runtime_addr);
    if (jit->unnamed_count < MAX_UNNAMED && !map_get(&runtime->unnamed, key)) {
        map_put(&runtime->unnamed, key, MAX(address->time_ns, 1));
        jit->unnamed_count++;
    }
    *memory = runtime->memory;
    return false;
}

/* Returns a temporary file with the symbols of the sampled addresses that had no name but now have
 * one. Returns -1 if there are none. */
static int list_late_names(struct runtime *runtime)
{
    SCOPED_BUFFER lines = {0};
    buffer_append_string(&lines, WIRE_SYMBOLS_MAGIC);
    MAP_EACH (entry, &runtime->unnamed) {
        struct jit_address address = {.runtime_addr = entry->key.low, .time_ns = entry->value};
        struct jit_code code;
        if (!find_code(runtime, &address, &code))
            continue;
        /* A symbol for the whole function would also name the addresses in it that were sampled
         * before it was loaded. So each covers one address, and the call before it. */
        uint64_t start = MAX(address.runtime_addr - 1, code.start);
        buffer_printf(&lines, "%" PRIx64 "+%" PRIx64 " J %.*s\n", start,
                      address.runtime_addr + 1 - start, (int)strcspn(code.name, "\r\n"), code.name);
    }
    AUTO_CLOSE fd =
        lines.size > strlen(WIRE_SYMBOLS_MAGIC) ? memfd_create("symbols", MFD_CLOEXEC) : -1;
    return fd >= 0 && file_write_all(fd, lines.data, lines.size) ? file_take(&fd) : -1;
}

void jit_offer_late_names(struct jit *jit, void (*offer)(void *context, struct binary *memory),
                          void *context)
{
    MAP_EACH (entry, &jit->runtimes) {
        struct runtime *runtime = map_pointer(entry->value);
        if (!runtime->ended_ms && !jit->system->is_running(jit->system, runtime->pid))
            runtime->ended_ms = clock_monotonic_ms();
        if (runtime->unnamed.count == 0 && !runtime->has_new_unnamed)
            continue;
        runtime->has_new_unnamed = false;
        if (!runtime->ended_ms)
            read_owner(runtime, runtime->pid);
        read_files(runtime, UINT64_MAX, READ_BYTES_FOR_LATE_NAMES);
        int fd = list_late_names(runtime);
        if (fd >= 0) {
            binaries_attach_symbols(jit->binaries, runtime->memory, fd);
            offer(context, runtime->memory);
            clear_unnamed(jit, runtime);
        }
    }
}

void jit_forget_ended(struct jit *jit)
{
    AUTO_FREE ARRAY(struct runtime *) dropped = {0};
    size_t total_functions = 0;
    int64_t now_ms = clock_monotonic_ms();
    MAP_EACH (entry, &jit->runtimes) {
        struct runtime *runtime = map_pointer(entry->value);
        size_t count = code_index_count(&runtime->files[JIT_DUMP].index) +
                       code_index_count(&runtime->files[JIT_PERF_MAP].index);
        if ((runtime->ended_ms && now_ms - runtime->ended_ms >= ENDED_GRACE_MS) ||
            total_functions + count > MAX_FUNCTIONS)
            ARRAY_PUSH(dropped, runtime);
        else
            total_functions += count;
    }
    ARRAY_EACH (runtime, dropped) {
        map_remove(&jit->runtimes, MAP_KEY(0, (*runtime)->pid));
        free_runtime(jit, *runtime);
    }
}
