/* Turns context switches into samples of the time that threads spend off the CPU.
 *
 * Every switch is recorded, so each thread's time is exact. Only some switches may come with a
 * stack. A wait without one is read from the system if it lasts long enough, and otherwise counts
 * for the thread's latest stack of a wait of similar length. So a rare long wait is never scaled
 * up, and is never mistaken for one of the many short ones around it.
 *
 * Time gathers on held stacks, and is passed on when one is replaced or when the owner settles.
 * One thread at a time. */
#pragma once
#include "agent/model/plan.h"
#include "agent/process/tracker.h"

#define OFFCPU_MAX_STACK_BYTES (64 * MIB) /* For all that are held. */

enum {
    OFFCPU_MAX_THREADS = 1 << 16
};

/* All that this points to is borrowed. */
struct offcpu_setup {
    const struct plan *plan;
    const struct plan_event *event;
    struct system *system;
    /* The thread as of now, never NULL. */
    const struct thread *(*find_thread)(void *context, uint32_t pid, uint32_t tid);
    /* The sample's period is the time in nanoseconds. */
    void (*pass_on)(void *context, const struct record *record, const struct thread *thread,
                    enum thread_state state);
    void *context;
};

struct offcpu;

struct offcpu *offcpu_create(const struct offcpu_setup *setup);
void offcpu_destroy(struct offcpu *offcpu); /* Accepts NULL. */

/* Announces a thread that may have been waiting when the records began, at time_ns. */
void offcpu_adopt(struct offcpu *offcpu, uint32_t pid, uint32_t tid, uint64_t time_ns);

/* These three take records in one order of time. The first takes the sample that precedes a
 * switch. The second takes switches, forks and exits, and is false if there is no room for another
 * thread. The third takes a sample of sched:sched_wakeup. */
void offcpu_add_stack(struct offcpu *offcpu, const struct record *record);
bool offcpu_add_switch(struct offcpu *offcpu, const struct record *record);
void offcpu_add_wakeup(struct offcpu *offcpu, const struct record *record);
/* Says that some switches between those times are missing. */
void offcpu_note_gap(struct offcpu *offcpu, uint64_t start_ns, uint64_t end_ns);

/* Asks the system about waits that have no stack or are in doubt. All records up to time_ns, which
 * is only just past, have been added. */
void offcpu_inspect(struct offcpu *offcpu, uint64_t time_ns);

/* Passes on all time up to time_ns, that of unfinished waits included. */
void offcpu_settle(struct offcpu *offcpu, uint64_t time_ns);
