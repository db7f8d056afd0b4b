/* Gives samples the frames of the runtimes in their processes. It follows which processes have
 * loaded a runtime, tells the walker about them, and pairs each walk with its sample.
 * docs/runtimes.md has the design. One thread at a time. */
#pragma once
#include "agent/model/plan.h"
#include "agent/process/tracker.h"
#include "agent/runtimes/functions.h"

struct runtimes;

/* Loads the walker, unless the plan turns all runtimes off. Call it from the main thread. It cannot
 * fail: without the walker, runtimes are still found, so that the user can be told what is not
 * shown. Borrows both arguments. */
struct runtimes *runtimes_create(const struct plan *plan, struct binaries *binaries);
void runtimes_destroy(struct runtimes *runtimes); /* Accepts NULL. */
DEFINE_OWNED(runtimes)

/* Returns why the walker could not be loaded, or NULL. */
const char *runtimes_problem(const struct runtimes *runtimes);
/* The BPF program for the sampling events, and what to poll for its records. Both may be -1. */
int runtimes_program_fd(const struct runtimes *runtimes);
int runtimes_poll_fd(const struct runtimes *runtimes);
/* Returns about how long the walk at a sample has lately taken, or 0 if there has been none. */
uint64_t runtimes_walk_ns(const struct runtimes *runtimes);

struct process_observer *runtimes_observer(struct runtimes *runtimes);
struct functions *runtimes_functions(struct runtimes *runtimes);

/* Reads the walker's records. Call it before handling the samples that the rings now hold. */
void runtimes_read(struct runtimes *runtimes);
/* Says that all samples up to this time have been handled. */
void runtimes_advance(struct runtimes *runtimes, uint64_t time_ns);

/* These return a list of struct runtime_frame, which may be empty and is valid until one of them is
 * called again. The first two take the frames that were copied at a sample and at a context switch.
 * The third reads them now. */
struct cursor runtimes_sampled_frames(struct runtimes *runtimes, const struct thread *thread,
                                      uint64_t time_ns);
struct cursor runtimes_switch_frames(struct runtimes *runtimes, const struct thread *thread,
                                     uint64_t time_ns);
struct cursor runtimes_blocked_frames(struct runtimes *runtimes, const struct thread *thread,
                                      uint64_t pc, uint64_t sp);

/* Call this instead for a tracepoint's sample, which has no walk and must not take another's. */
void runtimes_skip_tracepoint(struct runtimes *runtimes, const struct thread *thread);

/* Appends the key `runtimes` of a batch, with what was sampled since the last call. Accepts NULL.
 */
void runtimes_pack_report(struct runtimes *runtimes, struct buffer *out);
