/* Samples and their stacks, in the batches that the unwinder fills and the store writes. */
#pragma once
#include "collector/model/event.h"
#include "collector/model/location.h"

/* Says why a stack ends; docs/callchains.md explains each. The numbers are stored, so only append.
 */
enum stack_ending {
    ENDING_COMPLETE,
    ENDING_STITCHED,
    ENDING_TRUNCATED,
    ENDING_OTHER_STACK,
    ENDING_SCRUBBED,
    ENDING_NO_BINARY,
    ENDING_NO_UNWIND_INFO,
    ENDING_BAD_DATA,
    ENDING_UNVERIFIED,
    ENDING_COUNT,
};

/* Its thread, event and stack are indexes into the tables of its batch. */
struct sample {
    uint64_t weight; /* In the unit of its event. */
    uint32_t second; /* Counted from the batch's start_time, and less than its seconds. */
    uint32_t thread, event, stack;
};

/* A stack is a run of its batch's stack_locations, leaf first. */
struct stack {
    uint32_t first, depth; /* The depth is at least 1. */
    uint8_t method;        /* An enum wire_method. */
    uint8_t ending;        /* An enum stack_ending. */
};

/* The samples of one host over a few seconds. The tables refer to each other by index. All strings
 * are borrowed and valid UTF-8. Equal samples have not been added up yet. */
struct sample_batch {
    struct sampled_host {
        const char *name, *arch, *kernel, *cpu_model, *agent_version;
        uint32_t cpus;
        int64_t skew_ms; /* How far its clock is ahead of the collector's. */
    } host;
    bool imported;
    int64_t arrival_time, start_time, seconds;
    /* The agent did not sample the first head_ms of the first second, nor the last tail_ms of the
     * last one. */
    int64_t head_ms, tail_ms;

    ARRAY(struct sampled_event) events;
    ARRAY(struct sampled_process {
        uint32_t pid;
        const char *labels; /* A JSON object with sorted keys. */
        const char *cgroup, *service, *container, *exe, *comm;
    })
    processes;
    ARRAY(struct sampled_thread {
        uint32_t process;
        const char *name, *state;
    })
    threads;
    ARRAY(struct binary_ref) binaries;
    ARRAY(struct location) locations;
    ARRAY(uint32_t) stack_locations; /* Indexes into locations. */
    ARRAY(struct stack) stacks;      /* No two are equal. */
    ARRAY(struct sample) samples;
    ARRAY(struct sample_loss {
        int64_t time;
        uint32_t event;
        const char *reason;
        uint64_t count;
    })
    losses;
    ARRAY(char *) owned_names; /* The strings in the tables above that nothing else keeps alive. */
};
