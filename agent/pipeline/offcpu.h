/* Turns context switches into samples of the time that threads spend off the CPU.
 *
 * A wait is the time from a thread's switch out to its next switch in. Every switch is recorded, so
 * each thread's total is exact. But stacks are expensive, so only some switches come with one. A
 * wait without a stack gets one in either of two ways:
 *
 *  - If it lasts long enough, the thread is inspected: its stack is read through /proc.
 *  - Otherwise it gets a fallback: the thread's latest stack from a wait of similar length.
 *
 * A rare long wait is therefore never scaled up, and is never attributed to the stack of the many
 * short waits around it.
 *
 * Time accumulates on held stacks. It is emitted as a sample when a stack is replaced, and when the
 * owner calls offcpu_flush. One thread at a time. */
#pragma once
#include "agent/encode/scrub.h"
#include "agent/runtimes/runtimes.h"

#define OFFCPU_MAX_STACK_BYTES (64 * MIB) /* The budget for all held stacks together. */
#define OFFCPU_MAX_THREADS (1 << 16)

/* The owner sets the public fields, which are borrowed, and zeroes the rest. */
struct offcpu {
    const struct scrubber *scrubber;
    const struct plan_event *event;
    struct system *system;
    struct runtimes *runtimes; /* May be NULL. */
    /* Returns the thread in its current state, and never NULL. */
    const struct thread *(*find_thread)(void *context, uint32_t pid, uint32_t tid);
    /* Receives each sample. Its weight is the off-CPU time in nanoseconds. */
    void (*emit)(void *context, const struct scrubbed_sample *sample, const struct thread *thread,
                 enum thread_state state);
    void *context;

    /* Private. */
    struct scrubbed_sample scratch; /* Holds each sample while it is packed or emitted. */
    struct map waiters;             /* By tid. */
    struct map tids;      /* Maps a tid of the root PID namespace to ours, if different. */
    bool has_kernel_tids; /* The agent is in the root PID namespace. */
    size_t stack_bytes;
    /* Limits how often threads are read through /proc. Each read advances this time, and reading
     * pauses when it reaches the present. */
    uint64_t inspection_clock_ns;
};

void offcpu_deinit(struct offcpu *offcpu);

/* Adds a thread that may already have been waiting at time_ns, when recording began. */
void offcpu_adopt(struct offcpu *offcpu, uint32_t pid, uint32_t tid, uint64_t time_ns);

/* These three functions need their records in one common time order. offcpu_add_stack takes the
 * sample just before a switch out. offcpu_add_switch takes switches, forks and exits, and returns
 * false if it has no room for another thread. offcpu_add_wakeup takes samples of sched_wakeup. */
void offcpu_add_stack(struct offcpu *offcpu, const struct record *record);
bool offcpu_add_switch(struct offcpu *offcpu, const struct record *record);
void offcpu_add_wakeup(struct offcpu *offcpu, const struct record *record);
/* Notes that some switch records between these times were lost. */
void offcpu_note_gap(struct offcpu *offcpu, uint64_t start_ns, uint64_t end_ns);

/* Reads the state and stack of threads whose wait has no stack, or may have ended unrecorded.
 * time_ns must be close to the present, and all records up to it must have been added. */
void offcpu_inspect(struct offcpu *offcpu, uint64_t time_ns);

/* Emits all off-CPU time up to time_ns, including that of waits that have not ended. */
void offcpu_flush(struct offcpu *offcpu, uint64_t time_ns);
