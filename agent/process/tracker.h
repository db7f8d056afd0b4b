/* Knows each process and thread as of a sample's time. One thread at a time. */
#pragma once
#include "agent/process/mappings.h"

/* One address space: an exec starts a new one. */
struct process {
    uint32_t pid;
    uint64_t instance;
    uint64_t version; /* Unique to the process and to the state of the five fields below. */
    char comm[TASK_NAME_BYTES];
    char *exe, *cgroup; /* NULL if unknown. */
    struct workload workload;
    struct labels labels;
    struct mappings *mappings;
    bool is_starting; /* It has not been seen to run since its exec. */

    /* Private. */
    bool has_labels, is_stale;
    unsigned references;
    uint64_t described_ns;
};

struct thread {
    struct process *process;
    uint32_t tid;
    uint64_t version; /* Unique to the thread and its name. */
    char name[TASK_NAME_BYTES];
    bool has_exited;

    /* Private. */
    uint64_t exit_ns;
};

struct tracker;

/* Borrows system and binaries. Instances count up from first_instance. */
struct tracker *tracker_create(struct system *system, struct binaries *binaries,
                               uint64_t first_instance);
void tracker_destroy(struct tracker *tracker); /* Accepts NULL. */

/* Asks the system about a process that ran before sampling began. */
void tracker_load(struct tracker *tracker, uint32_t pid);

/* Takes a mapping, name, fork or exit record, or a LOST record that stands for some of those.
 * They may come in any order, but before the samples that follow them in time. */
void tracker_note(struct tracker *tracker, const struct record *record);

/* Applies what happened up to that time, and now and then forgets what has ended. */
void tracker_advance(struct tracker *tracker, uint64_t time_ns);

/* The thread, never NULL, and valid until the next call to the tracker. Its process's cgroup is
 * read again if that was last done before described_since_ns. */
struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid,
                              uint64_t described_since_ns);

size_t tracker_thread_count(const struct tracker *tracker);
