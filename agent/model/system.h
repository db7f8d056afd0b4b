/* What the pipeline may ask the sampled system, beyond its records. A live one answers from /proc.
 * Any of the functions may be NULL, since a recording cannot answer most questions. They are called
 * on the pipeline's thread. */
#pragma once
#include "agent/model/record.h"
#include "agent/model/workload.h"

enum {
    TASK_NAME_BYTES = 64 /* Kernel threads have longer names than the usual 16. */
};

struct binary;

struct thread_snapshot {
    uint32_t tid;
    char name[TASK_NAME_BYTES];
    bool has_exited; /* A leader that went before its threads. */
};

/* A process as it is now, with at least one thread. It borrows from the system until the next
 * read_process. */
struct process_snapshot {
    const char *exe;
    const struct thread_snapshot *threads;
    size_t thread_count;
    const struct record_mapping *mappings;
    size_t mapping_count;
    uint32_t reader_tid; /* A thread through which the mappings can be reached. */
};

/* Why a thread is off the CPU. */
enum thread_state {
    THREAD_STATE_NONE,
    THREAD_STATE_SLEEP,
    THREAD_STATE_IO,
    THREAD_STATE_RUNNABLE,
    THREAD_STATE_COUNT,
};

/* A thread as it is now. It borrows from the system until the next read_wait. */
struct wait_snapshot {
    enum thread_state state; /* NONE if it has exited; RUNNABLE also if it runs. */
    uint64_t time_ns;        /* Just after it was read, by the records' clock. */
    uint64_t run_count;      /* How often it has had a CPU, or 0 if unknown. */
    uint64_t pc, sp;         /* In user code, or 0 if unknown. */
    struct cursor stack;
};

/* Says whether an open file is the one that was looked for. */
typedef bool file_check(void *context, int fd);

typedef void symbol_visitor(void *context, const struct record_symbol *symbol);

struct system {
    bool (*read_process)(struct system *system, uint32_t pid, struct process_snapshot *out);
    bool (*is_running)(struct system *system, uint32_t tid);
    void (*read_wait)(struct system *system, uint32_t pid, uint32_t tid, size_t stack_bytes,
                      struct wait_snapshot *out);
    /* NULL if unknown; the caller frees it. */
    char *(*read_cgroup)(struct system *system, uint32_t tid);
    /* Replaces the contents of out. */
    void (*identify_cgroup)(struct system *system, const char *cgroup, struct workload *out);
    /* Adds the labels from a process's environment; false if that cannot be read now. */
    bool (*read_labels)(struct system *system, uint32_t tid, struct labels *out);
    /* Opens each place where a mapped file may be, and returns the first descriptor that passes
     * the check, or -1. */
    int (*open_mapped)(struct system *system, uint32_t tid, const struct record_mapping *mapping,
                       file_check *check, void *context);
    /* Borrows the kernel or module at an address and sets the offset, or returns NULL. */
    struct binary *(*find_kernel_code)(struct system *system, uint64_t runtime_addr,
                                       uint64_t *offset);
    /* Lists the code that the kernel has generated, without sizes. */
    void (*list_kernel_functions)(struct system *system, symbol_visitor *visit, void *context);
};
