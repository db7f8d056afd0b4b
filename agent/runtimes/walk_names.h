/* Turns a walk into named frames with lines. One thread at a time. */
#pragma once
#include "agent/model/record.h"
#include "agent/runtimes/found_runtimes.h"
#include "agent/runtimes/walk_records.h"
#include "shared/base/buffer.h"

/* The owner sets the seed, and zeroes the rest. */
struct walk_names {
    uint64_t seed;
    struct functions functions;
    void *states[LANGUAGE_COUNT]; /* What each runtime's name_site keeps between calls. */
};

void walk_names_deinit(struct walk_names *names);

/* Takes a function_record. */
void walk_names_add_function(struct walk_names *names, struct cursor record);

/* Appends a walk's frames to `out`, each as a struct runtime_frame. It reads what the walk lacks
 * from the process. Returns whether the frames are all there and named. */
bool walk_names_list(struct walk_names *names, const struct loaded_runtime *loaded, uint32_t pid,
                     struct walk_record *walk, struct buffer *out);

/* Does the same for a thread that is blocked, and walks it first. pc and sp are its registers. */
bool walk_names_list_blocked(struct walk_names *names, const struct loaded_runtime *loaded,
                             const struct thread *thread, uint64_t pc, uint64_t sp,
                             struct buffer *out);
