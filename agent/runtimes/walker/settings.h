/* What the agent tells its BPF programs. */
#pragma once
#include <stdint.h>

/* Where the running kernel keeps what the walker needs to know of a task. See task_layout.c. */
struct task_layout {
    uint32_t thread_pointer, group_leader, thread_pid; /* Offsets in struct task_struct. */
    uint32_t real_parent;                              /* The same, or 0 if it was not found. */
    uint32_t upid;  /* The offset in struct pid of the entry for the agent's PID namespace. */
    uint32_t level; /* How deeply that namespace is nested. */
    /* The offset of the pointer to the task's kernel stack, or 0 if it was not found, and where in
     * that stack the user's registers are. */
    uint32_t stack, registers;
    uint64_t pid_namespace; /* The kernel's address of the agent's PID namespace. */
};

/* The kernel's struct upid, which is a task's id in one namespace. */
struct kernel_upid {
    uint32_t number;
    uint64_t pid_namespace;
};

enum {
    PID_LEVEL_OFFSET = 4, /* Of `level` in struct pid. */
    PEEK_MAX_BYTES = 16384,
    PEEK_PIECE_BYTES = 256,
    MAX_TARGETS = 4096,
};

struct walker_settings {
    struct task_layout task;
    uint64_t seed;
    uint64_t wake_bytes; /* The agent is woken when the ring holds this much. */
    uint64_t full_bytes; /* Beyond this much, the ring takes only empty walks. */
    uint64_t generation; /* A function that was sent in an earlier one is sent again. */
};

/* What peek.bpf.c has read. */
struct peek_result {
    uint64_t task, kernel_tid;
    uint64_t words[PEEK_MAX_BYTES / sizeof(uint64_t)];
};

static inline uint64_t target_key(uint32_t pid, unsigned slot)
{
    return (uint64_t)slot << 32 | pid;
}
