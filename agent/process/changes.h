/* What happened to processes, queued in time order.
 *
 * A change is noted as soon as its record is read, because that is the best chance to open the file
 * or read the environment of a short-lived process. It takes effect later, when the samples before
 * it have been handled. One thread at a time. */
#pragma once
#include "agent/process/mappings.h"

enum change_kind {
    CHANGE_FORK,
    CHANGE_EXEC,
    CHANGE_RENAME,
    CHANGE_MAP,
    CHANGE_LABELS,
    CHANGE_EXIT,
    CHANGE_LOST, /* Some records are missing. */
};

struct change {
    uint64_t time_ns, order;
    enum change_kind kind;
    uint32_t pid, tid;
    uint32_t parent_pid, parent_tid; /* FORK. */
    char *text;                      /* The name for EXEC and RENAME, the path for MAP. */
    char *cgroup;                    /* EXEC; may be NULL. */
    struct mapping mapping;
    struct labels labels;
};

struct changes {
    struct system *system;
    struct binaries *binaries;
    ARRAY(struct change) queue;
    size_t first; /* Those before it are done. */
    uint64_t noted;
    bool is_unsorted;
    struct map unlabelled; /* Pids whose new environment could not be read yet. */
};

void changes_deinit(struct changes *changes);

/* Ignores records that change nothing. */
void changes_note(struct changes *changes, const struct record *record);

/* The oldest change, if it happened by that time. It stays valid until changes_pop. */
const struct change *changes_due(struct changes *changes, uint64_t time_ns);
void changes_pop(struct changes *changes);

/* The path of the next file that a process is about to map, if that is already known. */
const char *changes_next_file(const struct changes *changes, uint32_t pid);
