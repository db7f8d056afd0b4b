/* Adds mappings to processes, and keeps a binary's identity for code that a process has moved onto
 * other memory. One thread at a time. */
#pragma once
#include "agent/process/tracker.h"

/* Set the first two fields, which are borrowed, and leave the rest zero. */
struct moved_code {
    struct system *system;
    struct binaries *binaries;
    ARRAY(struct covered_code) covered; /* The comparisons that are to be repeated. */
};

void moved_code_deinit(struct moved_code *moved);

/* Adds the mapping that a record describes to a process. */
void moved_code_add_mapping(struct moved_code *moved, struct process *process, uint32_t tid,
                            const struct record_mapping *record, const struct mapping *added);
/* Looks for code that has covered a binary without a record. Call this when process->remaps is due,
 * and no record is waiting that would explain such code. */
void moved_code_find_remaps(struct moved_code *moved, struct process *process, uint32_t tid,
                            uint64_t now_ns);
/* Returns whether any part of the range holds a binary's code. */
bool moved_code_covers_binary(const struct process *process, uint64_t start, uint64_t end);
/* Call this for a new process that has its parent's mappings. */
void moved_code_fork(struct moved_code *moved, const struct process *parent, struct process *child);
/* Call this before a process is freed. */
void moved_code_forget(struct moved_code *moved, const struct process *process);

/* Repeats the comparisons that are due. */
void moved_code_advance(struct moved_code *moved, uint64_t now_ns);
/* Returns when the next comparison is due, or UINT64_MAX. */
uint64_t moved_code_due_ns(const struct moved_code *moved);
