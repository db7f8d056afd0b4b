/* A queue of changes to processes, sorted by time, which the tracker applies.
 *
 * A change is queued as soon as its record is read, because that is the best chance to open the
 * files or read the environment of a short-lived process. The change is applied later, once all
 * earlier samples have been handled. One thread at a time. */
#pragma once
#include "agent/process/mappings.h"

enum change_kind {
    CHANGE_FORK,
    CHANGE_EXEC,
    CHANGE_RENAME,
    CHANGE_MAP,
    CHANGE_LABELS,
    CHANGE_EXIT,
    CHANGE_LOST, /* Some records were lost. */
};

struct change {
    /* order counts the changes as they are queued, and breaks ties in time. */
    uint64_t time_ns, order;
    enum change_kind kind;
    uint32_t pid, tid;
    uint32_t parent_pid, parent_tid; /* For FORK. */
    char *text;                      /* The name for EXEC and RENAME, the path for MAP. */
    char *cgroup;                    /* For EXEC; may be NULL. */
    struct mapping mapping;
    struct labels labels;
};

struct changes {
    struct system *system;
    struct binaries *binaries;
    ARRAY(struct change) queue;
    size_t first; /* The changes before this index have been popped. */
    uint64_t noted;
    bool is_unsorted;
    struct map unlabelled; /* The set of pids whose environment could not be read after an exec. */
};

void changes_deinit(struct changes *changes);

/* Queues the change that a record describes. Other records are ignored. */
void changes_note(struct changes *changes, const struct record *record);

/* Returns the oldest change if it happened by time_ns, and otherwise NULL. The change stays valid
 * until changes_pop removes it. */
const struct change *changes_due(struct changes *changes, uint64_t time_ns);
void changes_pop(struct changes *changes);

/* Returns the path of the next file that the process will map, if that change is near the front of
 * the queue, and otherwise NULL. Just after an exec, this is the program's path. */
const char *changes_next_file(const struct changes *changes, uint32_t pid);
