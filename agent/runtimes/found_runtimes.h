/* Finds the runtimes in binaries, and keeps for each process the list of those that it has loaded.
 * One thread at a time. */
#pragma once
#include "agent/process/tracker.h"
#include "agent/runtimes/runtime.h"

/* The runtime in one binary, which owns this struct. */
struct found_runtime {
    const struct runtime *runtime;
    struct runtime_build build;
    uint64_t serial;
    Elf64_Phdr code; /* The first executable segment. */
    /* What the next batch reports. `problem` is why a process could not be read, or NULL. */
    uint64_t samples, unread_samples;
    const char *problem;
};

/* A runtime in one process. */
struct loaded_runtime {
    struct binary *binary; /* A reference. */
    uint64_t load_bias;
};

struct process_runtimes {
    uint64_t instance;
    size_t count;
    struct loaded_runtime list[WALK_TARGETS_IN_PROCESS];
    bool is_left_out; /* The walker had no room for it. */
    bool is_waiting;  /* One of the builds could not be completed yet. */
};

/* Returns the runtime that a binary holds, or NULL. It searches each binary once. */
struct found_runtime *found_runtime_in(struct binaries *binaries, struct binary *binary);

/* Adds the runtime that a mapping holds, if the mapping has the start of its code. Returns whether
 * the list has changed. */
bool process_runtimes_add(struct process_runtimes *runtimes, const struct process *process,
                          const struct mapping *mapping);
void process_runtimes_deinit(struct process_runtimes *runtimes);

/* Tries to complete the build from this process, and returns whether it did. */
bool loaded_runtime_complete(const struct loaded_runtime *loaded, uint32_t pid);
struct walk_target loaded_runtime_target(const struct loaded_runtime *loaded);
uint64_t loaded_runtime_id(const struct loaded_runtime *loaded);
