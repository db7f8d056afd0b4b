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
#include "agent/runtimes/jit_file.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

/* These limit how much of a file is read at once, because the sampler must return to its rings
 * soon. Functions in the unread part are named late. */
#define READ_BYTES_FOR_SAMPLE (4 * MIB)
#define READ_BYTES_FOR_LATE_NAMES (32 * MIB)

enum {
    MAX_RUNTIMES = 4096,
    MAX_UNNAMED = 1 << 17,   /* Addresses without a name, in all processes together. */
    MAX_FUNCTIONS = 1 << 20, /* In all processes together. */
    /* A process is kept this long after it exits, because its samples may still be in the rings. */
    ENDED_GRACE_MS = 2000,
};

/* Says where a process keeps its perf map, and which files it can have written. */
struct jit_home {
    int tmp_fd;       /* Its /tmp, which stays usable after it exits; -1 if it has none. */
    uint32_t own_pid; /* The pid that it sees in its own PID namespace. */
    uid_t uid;
    int64_t started_s; /* Unix time. An older file was left by an earlier process with this pid. */
};

/* A process that has generated code. */
struct runtime {
    uint32_t pid;
    uint64_t instance; /* The process's instance; 0 until it is sampled. */
    bool has_home;
    struct jit_home home;
    struct jit_file files[JIT_FORMAT_COUNT];
    /* When the files were last read, and when the process was found to have exited (or 0). */
    uint64_t read_ns;
    int64_t ended_ms;

    struct binary *memory; /* The binary under which the addresses in unnamed were sent. */
    struct map unnamed;
};

struct jit {
    struct system *system;
    struct binaries *binaries;
    struct map runtimes; /* By pid. */
    size_t unnamed_count;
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

/* Reads a process's details through one of its threads. Returns false if the thread is gone or the
 * agent may not see it. */
static bool jit_home_init(struct jit_home *home, uint32_t pid, uint32_t tid)
{
    *home = (struct jit_home){.tmp_fd = -1, .own_pid = pid};
    SCOPED_BUFFER status = {0};
    char path[64];
    struct error ignored;
    snprintf(path, sizeof path, "/proc/%u/task/%u/status", pid, tid);
    if (!file_read(path, 256 * KIB, &status, &ignored) ||
        !read_last_number(buffer_string(&status), "\nUid:", &home->uid))
        return false;
    read_last_number(buffer_string(&status), "\nNStgid:", &home->own_pid);
    home->started_s = procfs_start_time(pid);
    home->tmp_fd = open_tmp(tid);
    return true;
}

/* Returns whether the process can have written the file. */
static bool jit_home_owns(const struct jit_home *home, int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_uid == home->uid &&
           file.st_mtime >= home->started_s;
}

/* Opens the process's perf map. Returns -1 if it has no acceptable map, or if current_fd is already
 * that file. */
static int jit_home_open_map(const struct jit_home *home, int current_fd)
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

struct jit *jit_create(struct system *system, struct binaries *binaries)
{
    struct jit *jit = NEW(struct jit);
    *jit = (struct jit){.system = system, .binaries = binaries};
    return jit;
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
    file_close(&runtime->home.tmp_fd);
    free(runtime);
}

void jit_destroy(struct jit *jit)
{
    if (!jit)
        return;
    MAP_EACH (entry, &jit->runtimes)
        free_runtime(jit, map_pointer(entry->value));
    map_deinit(&jit->runtimes);
    free(jit);
}

static void remove_runtime(struct jit *jit, struct runtime *runtime)
{
    map_remove(&jit->runtimes, MAP_KEY(0, runtime->pid));
    free_runtime(jit, runtime);
}

/* Looks up the process's user and /tmp again, because it may change its user or root directory
 * after it has begun to generate code. */
static void find_home(struct runtime *runtime, uint32_t tid)
{
    struct jit_home home;
    if (!jit_home_init(&home, runtime->pid, tid))
        return;
    if (home.tmp_fd < 0)
        home.tmp_fd = file_take(&runtime->home.tmp_fd);
    file_close(&runtime->home.tmp_fd);
    runtime->home = home;
    runtime->has_home = true;
}

static struct runtime *require_runtime(struct jit *jit, uint32_t pid, uint32_t tid)
{
    struct runtime *runtime = map_get_pointer(&jit->runtimes, MAP_KEY(0, pid));
    if (runtime || jit->runtimes.count >= MAX_RUNTIMES)
        return runtime;
    runtime = NEW(struct runtime);
    *runtime = (struct runtime){.pid = pid, .home.tmp_fd = -1};
    for (int format = 0; format < JIT_FORMAT_COUNT; format++)
        jit_file_init(&runtime->files[format], format, -1);
    find_home(runtime, tid);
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

struct dump_search {
    const struct jit_home *home;
    uint64_t inode;
};

/* Returns whether fd is the jitdump that the process mapped. The inode proves that, whichever path
 * the file was opened by. */
static bool is_dump(void *context, int fd)
{
    const struct dump_search *search = context;
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_ino == search->inode && jit_home_owns(search->home, fd);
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
    find_home(runtime, tid);
    struct dump_search search = {&runtime->home, mapping->inode};
    if (runtime->has_home)
        replace_file(runtime, JIT_DUMP,
                     jit->system->open_mapped(jit->system, tid, mapping, is_dump, &search));
}

static void read_files(struct runtime *runtime, uint64_t until_ns, size_t max_bytes)
{
    if (runtime->has_home)
        replace_file(runtime, JIT_PERF_MAP,
                     jit_home_open_map(&runtime->home, runtime->files[JIT_PERF_MAP].fd));
    runtime->read_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    for (int format = 0; format < JIT_FORMAT_COUNT; format++)
        jit_file_read(&runtime->files[format], until_ns, runtime->read_ns, max_bytes);
}

static const struct code_function *find_function(struct runtime *runtime, uint64_t runtime_addr)
{
    const struct code_function *function = jit_file_find(&runtime->files[JIT_DUMP], runtime_addr);
    return function ? function : jit_file_find(&runtime->files[JIT_PERF_MAP], runtime_addr);
}

/* Looks for a jitdump that was mapped before sampling began, and that therefore has no record. */
static void find_earlier_dump(struct jit *jit, uint32_t pid)
{
    struct process_snapshot snapshot;
    if (jit->system->read_process && jit->system->read_process(jit->system, pid, &snapshot))
        for (size_t i = 0; i < snapshot.mapping_count; i++)
            jit_note_mapping(jit, pid, snapshot.reader_tid, &snapshot.mappings[i]);
}

/* Attaches the runtime to a new instance of its pid. After an exec or a reuse of the pid, this
 * drops what belonged to the previous program, but keeps a jitdump that can be the new
 * program's. */
static void attach_instance(struct jit *jit, struct runtime *runtime, const struct process *process)
{
    if (runtime->instance) {
        clear_unnamed(jit, runtime);
        find_home(runtime, process->pid);
        jit_file_deinit(&runtime->files[JIT_PERF_MAP]);
        if (!jit_home_owns(&runtime->home, runtime->files[JIT_DUMP].fd))
            jit_file_deinit(&runtime->files[JIT_DUMP]);
        runtime->read_ns = 0;
        runtime->ended_ms = 0;
    }
    runtime->instance = process->instance;
    if (runtime->files[JIT_DUMP].fd < 0)
        find_earlier_dump(jit, process->pid);
}

const struct code_function *jit_find(struct jit *jit, const struct process *process,
                                     uint64_t runtime_addr, uint64_t time_ns,
                                     struct binary **memory)
{
    *memory = NULL;
    struct runtime *runtime = require_runtime(jit, process->pid, process->pid);
    if (!runtime)
        return NULL;
    if (runtime->instance != process->instance)
        attach_instance(jit, runtime, process);
    /* The files are read again only for a sample that is newer than the last read, which happens
     * once for each drain of the rings, or when a jitdump's next record is due. */
    uint64_t next_ns = runtime->files[JIT_DUMP].next_ns;
    if (time_ns > runtime->read_ns || (next_ns && time_ns >= next_ns))
        read_files(runtime, time_ns, READ_BYTES_FOR_SAMPLE);
    const struct code_function *function = find_function(runtime, runtime_addr);
    if (function)
        return function;

    if (!runtime->memory)
        runtime->memory = binaries_for_memory(jit->binaries);
    if (jit->unnamed_count < MAX_UNNAMED) {
        uint64_t *slot = map_slot(&runtime->unnamed, MAP_KEY(0, runtime_addr));
        jit->unnamed_count += *slot == 0;
        *slot = 1;
    }
    *memory = runtime->memory;
    return NULL;
}

/* Returns a file with a symbol list for the unnamed addresses that now have a name, or -1 if there
 * are none. */
static int list_late_names(struct runtime *runtime)
{
    SCOPED(map) listed = {0};
    SCOPED_BUFFER lines = {0};
    buffer_append_string(&lines, WIRE_SYMBOLS_MAGIC);
    MAP_EACH (entry, &runtime->unnamed) {
        const struct code_function *function = find_function(runtime, entry->key.low);
        if (!function || map_get(&listed, MAP_KEY(0, function->start)))
            continue;
        map_put(&listed, MAP_KEY(0, function->start), 1);
        buffer_printf(&lines, "%" PRIx64 "+%" PRIx64 " J %s\n", function->start,
                      function->end - function->start, function->name->text);
    }
    AUTO_CLOSE fd = listed.count ? memfd_create("symbols", MFD_CLOEXEC) : -1;
    return fd >= 0 && file_write_all(fd, lines.data, lines.size) ? file_take(&fd) : -1;
}

static size_t function_count(const struct runtime *runtime)
{
    return code_index_count(&runtime->files[JIT_DUMP].index) +
           code_index_count(&runtime->files[JIT_PERF_MAP].index);
}

void jit_offer_late_names(struct jit *jit, void (*offer)(void *context, struct binary *memory),
                          void *context)
{
    AUTO_FREE ARRAY(struct runtime *) dropped = {0};
    size_t total_functions = 0;
    int64_t now_ms = clock_monotonic_ms();
    MAP_EACH (entry, &jit->runtimes) {
        struct runtime *runtime = map_pointer(entry->value);
        if (!runtime->ended_ms && !jit->system->is_running(jit->system, runtime->pid))
            runtime->ended_ms = now_ms;
        if (runtime->unnamed.count > 0) {
            if (!runtime->ended_ms)
                find_home(runtime, runtime->pid);
            read_files(runtime, UINT64_MAX, READ_BYTES_FOR_LATE_NAMES);
            int fd = list_late_names(runtime);
            if (fd >= 0) {
                binaries_attach_symbols(jit->binaries, runtime->memory, fd);
                offer(context, runtime->memory);
                clear_unnamed(jit, runtime);
            }
        }
        total_functions += function_count(runtime);
        if ((runtime->ended_ms && now_ms - runtime->ended_ms >= ENDED_GRACE_MS) ||
            total_functions > MAX_FUNCTIONS) {
            total_functions -= function_count(runtime);
            ARRAY_PUSH(dropped, runtime);
        }
    }
    ARRAY_EACH (runtime, dropped)
        remove_runtime(jit, *runtime);
}
