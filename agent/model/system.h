/* The interface through which the pipeline's thread reads facts that perf records do not carry.
 * process/live_system.h implements it from /proc. The importer implements only a part of it, so any
 * of the functions may be NULL. */
#pragma once
#include "agent/model/record.h"
#include "agent/model/workload.h"
#include "shared/base/files.h"

#define TASK_NAME_BYTES 64 /* Kernel threads have longer names than the usual 16. */

struct binary;

struct thread_snapshot {
    uint32_t tid;
    char name[TASK_NAME_BYTES];
    bool has_exited; /* A main thread stays in /proc if it exits before the other threads. */
};

/* The current state of a process, which has at least one thread. Valid until read_process is called
 * again. */
struct process_snapshot {
    const char *exe;
    const struct thread_snapshot *threads;
    size_t thread_count;
    const struct record_mapping *mappings; /* Where two overlap, the later one counts. */
    size_t mapping_count;
    uint32_t reader_tid; /* A live thread, through which the mapped files can be opened. */
};

/* Says why a thread is off the CPU. */
enum thread_state {
    THREAD_STATE_NONE,
    THREAD_STATE_SLEEP,
    THREAD_STATE_IO,
    THREAD_STATE_RUNNABLE,
    THREAD_STATE_COUNT,
};

/* The current state of a thread that may be blocked. Valid until read_wait is called again. */
struct wait_snapshot {
    enum thread_state state; /* NONE if it has exited. A running thread counts as RUNNABLE. */
    uint64_t time_ns;        /* When the snapshot was finished, by the clock of perf records. */
    uint64_t run_count;      /* How often it has been scheduled, or 0 if unknown. */
    uint64_t pc, sp;         /* Its registers in user code, or 0 if unknown. */
    struct cursor stack;
};

struct address_range {
    uint64_t start, end;
};

/* All zeroes is an empty list. */
struct address_ranges {
    ARRAY(struct address_range) list;
};

static inline void address_ranges_deinit(struct address_ranges *ranges)
{
    ARRAY_FREE(ranges->list);
}

/* Returns whether an open file is the one that the caller is looking for. */
typedef bool file_check(void *context, int fd);

typedef void symbol_visitor(void *context, const struct record_symbol *symbol);

struct system {
    const char *host; /* The name that samples are stored under. May be NULL. */
    bool (*read_process)(struct system *system, uint32_t pid, struct process_snapshot *out);
    bool (*is_running)(struct system *system, uint32_t tid);
    void (*read_wait)(struct system *system, uint32_t pid, uint32_t tid, size_t stack_bytes,
                      struct wait_snapshot *out);
    /* Returns the thread's cgroup path, which the caller frees, or NULL if it is unknown. */
    char *(*read_cgroup)(uint32_t tid);
    /* Adds the labels from a process's environment. Returns false if it cannot be read now. */
    bool (*read_labels)(struct system *system, uint32_t tid, struct labels *out);
    /* Returns a descriptor for the file that was mapped, if check accepts it, or -1. If the mapping
     * has a build-id, check must compare that. */
    int (*open_mapped)(struct system *system, uint32_t tid, const struct record_mapping *mapping,
                       file_check *check, void *context);
    /* Makes a key that is the same only for mappings of the same part of an unchanged file, without
     * opening the file. Returns false if it cannot. */
    bool (*stamp_mapped)(uint32_t tid, const struct record_mapping *mapping, struct map_key *out);
    /* Lists the pages of a file's former mapping where the thread's memory now holds a copy of the
     * file's code. If file is not open, it opens the path. Returns false if it cannot compare them.
     */
    bool (*find_copied_code)(uint32_t tid, const struct record_mapping *original,
                             struct file_part file, struct address_ranges *out);
    /* Lists the thread's executable mappings that are anonymous or of a memfd. */
    void (*list_anonymous_code)(uint32_t tid, struct address_ranges *out);
    /* Returns the kernel or module at an address (borrowed) or NULL, and sets the offset in it. */
    struct binary *(*find_kernel_code)(struct system *system, uint64_t runtime_addr,
                                       uint64_t *offset);
    /* Lists the functions that the kernel has generated. Their sizes are unknown. */
    void (*list_kernel_functions)(symbol_visitor *visit, void *context);
};

/* Returns whether the sampled processes are running now, as opposed to being in a recording. */
static inline bool system_is_live(const struct system *system)
{
    return system->is_running != NULL;
}
