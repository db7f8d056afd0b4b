/* Samples and their stacks, in the batches that the unwinder fills and the store writes. */
#pragma once
#include "collector/model/branch.h"
#include "collector/model/event.h"
#include "collector/model/intervals.h"
#include "collector/model/location.h"

/* The reason under which a sample is counted if another agent's samples stand for the same time. */
#define LOSS_SAMPLED_TWICE "sampled_twice"
/* The inode number of the PID namespace that all others descend from; PROC_PID_INIT_INO. */
#define ROOT_PID_NAMESPACE UINT32_C(0xeffffffc)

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

/* The thread, event and stack of a sample are indexes into the tables of its batch. */
struct sample {
    uint64_t weight; /* In the unit of its event. */
    uint32_t second; /* When the sample was taken, in seconds after the batch's start_time. */
    uint32_t thread, event, stack;
    uint32_t first_branch, branch_count; /* Its part of the batch's `branches`. */
};

/* A stack is `depth` consecutive entries of the batch's stack_locations, leaf first. */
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
        int64_t skew_ms;          /* How far the host's clock is ahead of the collector's. */
        const char *distribution; /* The ID in its os-release. It may be empty or NULL. */
    } host;
    bool imported;
    bool is_whole_host; /* The agent samples all of its host. */
    /* These tell whether two agents see the same process; see schema/wire.md. `boot` is 0 for an
     * agent that does not say, and target_cgroup is empty unless the agent samples a cgroup. */
    uint64_t boot;
    uint32_t pid_namespace;
    const char *target_cgroup;
    const char *labels; /* The agent's own labels, in the form of a process's. NULL means none. */
    bool is_last;       /* The agent finished cleanly with this batch. */
    int64_t arrival_time, start_time, seconds;
    /* A batch covers whole seconds, but sampling may have started or stopped within one. These are
     * the milliseconds without sampling at the start of the batch and at its end. */
    int64_t head_ms, tail_ms;

    /* NULL, or for each event the time that other agents had accounted for, for all that this one
     * samples. Its labels have no samples there, so that time must not count for them. */
    struct intervals *yielded_times;

    ARRAY(struct sampled_event) events;
    ARRAY(struct sampled_process {
        uint32_t pid;
        const char *labels; /* A JSON object with sorted keys. */
        const char *cgroup, *service, *container, *exe, *comm;
        /* If it lives in a PID namespace below the agent's, that namespace and its pid there. */
        uint32_t inner_namespace, inner_pid;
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
    sampled_branches branches;
    ARRAY(struct sample_loss {
        int64_t time;
        uint32_t event;
        const char *reason;
        uint64_t count;
        /* In an import, the id of the recording's losses with this reason, and their total up to
         * and including these. The total is 0 if it is unknown. */
        uint64_t part, total;
    })
    losses;
    ARRAY(struct sampled_runtime {
        const char *name, *version; /* Such as "python" and "3.11.2". The version may be empty. */
        const char *path;           /* Of its program or library. */
        const char *problem;        /* Why its frames cannot be read, and the remedy; or empty. */
        uint64_t samples;           /* Of the processes that hold it. */
        uint64_t unread_samples;    /* Those whose runtime frames are missing, cut or unnamed. */
    })
    runtimes;
    /* These say where in a recording the samples come from, as schema/wire.md describes. `origins`
     * is empty, or has an entry for each sample. */
    const char *host_alias;
    ARRAY(uint64_t) parts;
    ARRAY(struct sample_origin {
        uint32_t part; /* An index into parts. */
        uint8_t place, check;
    })
    origins;
    /* Strings that the tables above point to, and that the batch frees. */
    ARRAY(char *) owned_names;
};

/* Clamps a time in seconds, so that arithmetic on it cannot overflow. */
static inline int64_t sample_clamp_time(int64_t time)
{
    const int64_t limit = INT64_C(1) << 48;
    return MAX(-limit, MIN(time, limit));
}

/* These return the time that the batch covers: all of it, or that in one of its seconds. */
struct interval sample_batch_interval(const struct sample_batch *batch);
struct interval sample_batch_second(const struct sample_batch *batch, uint32_t second);

/* Returns a copy without samples, stacks and losses, which borrows everything else. */
struct sample_batch sample_batch_empty_copy(const struct sample_batch *batch);
void sample_batch_free_copy(struct sample_batch *copy); /* Accepts a zeroed struct. */

/* Adds a sample of the batch to such a copy, with its stack. new_stacks starts with a 0 for each
 * stack of the batch, and gets their indexes in the copy plus one. */
static inline void sample_batch_copy_sample(struct sample_batch *copy,
                                            const struct sample_batch *batch, struct sample sample,
                                            uint32_t *new_stacks)
{
    if (!new_stacks[sample.stack]) {
        ARRAY_PUSH(copy->stacks, batch->stacks.items[sample.stack]);
        new_stacks[sample.stack] = (uint32_t)copy->stacks.count;
    }
    sample.stack = new_stacks[sample.stack] - 1;
    ARRAY_PUSH(copy->samples, sample);
}
