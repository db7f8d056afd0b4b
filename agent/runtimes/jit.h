/* Names the JIT code of running processes from their perf maps and jitdumps.
 *
 * An address that the process has described by the time of the sample is sent as a named function.
 * Any other address is sent as part of the process's anonymous memory, and is remembered, because
 * its name may still come: a JVM writes its map only on request or at exit, and runtimes buffer
 * their jitdumps. Names that appear later are offered to the collector as a symbol list for that
 * memory. One thread at a time. */
#pragma once
#include "agent/process/tracker.h"
#include "agent/runtimes/code_index.h"

/* The owner sets system and binaries, which are borrowed, and zeroes the rest. */
struct jit {
    struct system *system;
    struct binaries *binaries;
    struct map runtimes; /* The processes that have generated code, by pid. */
    size_t unnamed_count;
};

void jit_deinit(struct jit *jit);

/* Looks for a jitdump or for generated code in a new mapping. Call this as soon as the record is
 * read, while the process's files can still be opened. */
void jit_note_mapping(struct jit *jit, uint32_t pid, uint32_t tid,
                      const struct record_mapping *mapping);

/* Returns the JIT function that was at the address at time_ns (CLOCK_MONOTONIC), valid until the
 * next call. If the address has no name, returns NULL and sets *memory to the binary that stands
 * for the process's anonymous memory, or to NULL if there are too many processes to track. */
const struct code_function *jit_find(struct jit *jit, const struct process *process,
                                     uint64_t runtime_addr, uint64_t time_ns,
                                     struct binary **memory);

/* Looks for the names of JIT addresses that were sent without one. For each process that now has
 * some, calls offer with the binary that stands for its anonymous memory. Also forgets the
 * processes that have exited. Call this before closing a batch. */
void jit_offer_late_names(struct jit *jit, void (*offer)(void *context, struct binary *memory),
                          void *context);
