/* Names the JIT code of running processes from their perf maps and jitdumps.
 *
 * An address that the process has described by the time its batch is closed is sent as a named
 * function. Any other address is sent as part of the process's anonymous memory, and is remembered,
 * because its name may still come: a JVM writes its map only on request or at exit, and runtimes
 * buffer their jitdumps. Names that appear later are offered to the collector as a symbol list for
 * that memory. One thread at a time. */
#pragma once
#include "agent/process/tracker.h"
#include "agent/runtimes/jit_file.h"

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

/* An address in a process's generated code, as one sample saw it. */
struct jit_address {
    uint32_t pid;
    bool is_return;
    uint64_t instance; /* A copy of process.instance. */
    uint64_t runtime_addr;
    uint64_t time_ns; /* By CLOCK_MONOTONIC. */
};

/* Describes the code that was at the address at its time, or returns false if that has no name yet.
 * The result is valid until the next call. */
bool jit_find(struct jit *jit, const struct jit_address *address, struct jit_code *code);
/* Returns whether an address that jit_find has just failed to name follows the call in one of
 * Python's trampolines. This reads the process's memory, so keep the answer. */
bool jit_is_trampoline(struct jit *jit, const struct jit_address *address);

/* Call the three functions below, in this order, to close a batch. */

/* Reads what the processes have written since, if they have addresses without a name. For each
 * process that has now named some from earlier batches, calls offer with the binary that stands for
 * its anonymous memory. */
void jit_offer_late_names(struct jit *jit, void (*offer)(void *context, struct binary *memory),
                          void *context);
/* Tries again for an address of this batch that jit_find could not name. If it still has no name,
 * this remembers it, and sets *memory to the binary that stands for the process's anonymous memory,
 * or to NULL if the process is not tracked. */
bool jit_find_late(struct jit *jit, const struct jit_address *address, struct jit_code *code,
                   struct binary **memory);
/* Forgets the processes that have exited, and others if all together have too many functions. */
void jit_forget_ended(struct jit *jit);
