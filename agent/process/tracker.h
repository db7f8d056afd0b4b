/* Tracks every process and thread as of the sample being handled. One thread at a time. */
#pragma once
#include "agent/process/mappings.h"

/* When to look for code that a process has moved with mremap. See moved_code.c. */
struct remap_watch {
    uint64_t due_ns; /* 0 if there is no reason to look. */
    uint64_t delay_ns, until_ns;
    uint64_t seen_hash; /* Of the ranges that covered a binary at the last look. */
};

/* A process is one address space, so an exec creates a new process with the same pid. */
struct process {
    uint32_t pid;
    uint64_t instance; /* Identifies the process among all that have had its pid. */
    uint64_t version;  /* Globally unique. Changes with comm, exe, cgroup, workload or labels. */
    char comm[TASK_NAME_BYTES];
    char *exe, *cgroup; /* NULL if unknown. */
    struct workload workload;
    struct labels labels;
    struct mappings *mappings;
    struct binary *program; /* The binary of exe, or NULL if it is unknown. */
    bool is_starting; /* It has called exec, and no sample has shown the new program running yet. */

    /* Private. */
    bool has_labels;
    bool is_stale; /* Records were lost, so it is read from /proc when next sampled. */
    unsigned references, running_threads;
    uint64_t described_ns;
    struct remap_watch remaps;
};

struct thread {
    struct process *process;
    uint32_t tid;
    uint64_t version; /* Unique across all threads, and changes whenever the name does. */
    char name[TASK_NAME_BYTES];
    bool has_exited;
    uint64_t exit_ns;
};

/* Hears of changes to address spaces as the tracker applies them. */
struct process_observer {
    void (*on_mapping)(struct process_observer *, const struct process *, const struct mapping *);
    void (*on_fork)(struct process_observer *, const struct process *parent,
                    const struct process *child);
    /* The process has exited or been replaced. This may be called twice. */
    void (*on_end)(struct process_observer *, const struct process *);
};

/* Borrows system and binaries. Instance numbers count up from first_instance. */
struct tracker *tracker_create(struct system *system, struct binaries *binaries,
                               uint64_t first_instance);
void tracker_destroy(struct tracker *tracker); /* Accepts NULL. */

void tracker_set_observer(struct tracker *tracker,
                          struct process_observer *observer); /* Borrows. */

/* Reads a process from /proc if it still exists. Returns NULL if it is gone and was never seen. */
struct process *tracker_load(struct tracker *tracker, uint32_t pid);

/* Queues a mapping, name, fork, exit or LOST record. Records may come in any order, but each must
 * come before tracker_advance passes its time. */
void tracker_note(struct tracker *tracker, const struct record *record);

/* Opens the files of all queued records, so call it soon after tracker_note. Applies the records up
 * to time_ns. Also deletes exited threads from time to time. */
void tracker_advance(struct tracker *tracker, uint64_t time_ns);

/* Returns the time at which tracker_advance has work to do even without new records, or UINT64_MAX.
 */
uint64_t tracker_due_ns(const struct tracker *tracker);

/* Returns the thread, which is never NULL and is valid until the next call to the tracker. Reads
 * its process's cgroup again if that was last done before described_since_ns. */
struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid,
                              uint64_t described_since_ns);

size_t tracker_thread_count(const struct tracker *tracker);
/* Maps each pid to its struct process. A process stays in the map for a while after its exit. */
const struct map *tracker_processes(const struct tracker *tracker);

static inline bool process_is_running(const struct process *process)
{
    return process->running_threads > 0;
}

/* A copy of a thread and its process, for samples that are encoded after a possible exit or exec.
 * All zeroes is an empty copy. It points into itself, so it must not be moved. */
struct thread_copy {
    struct thread thread;
    struct process process;
};

void thread_copy_set(struct thread_copy *copy, const struct thread *thread);
void thread_copy_deinit(struct thread_copy *copy);
