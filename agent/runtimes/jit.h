/* Names the generated code of running processes, as of each sample.
 *
 * An address that its process has described is sent as a named function. Any other is sent as part
 * of the process's anonymous memory, and remembered: a JVM writes its map only when asked or at
 * exit, and jitdumps are buffered. Names that turn up later are offered as a symbol list for that
 * memory. One thread at a time. */
#pragma once
#include "agent/process/tracker.h"
#include "agent/runtimes/code_index.h"

struct jit;

/* Borrows both. */
struct jit *jit_create(struct system *system, struct binaries *binaries);
void jit_destroy(struct jit *jit); /* Accepts NULL. */

/* Call as soon as the mapping is known, while the process's files can still be reached. */
void jit_note_mapping(struct jit *jit, uint32_t pid, uint32_t tid,
                      const struct record_mapping *mapping);

/* The function at an address, valid until the next call. If there is none, sets *memory to the
 * binary that stands for the process's anonymous memory, or to NULL if the process is not followed.
 * Times are those of CLOCK_MONOTONIC. */
const struct code_function *jit_find(struct jit *jit, const struct process *process,
                                     uint64_t runtime_addr, uint64_t time_ns,
                                     struct binary **memory);

/* Call before sealing a batch. Calls offer with each binary whose symbol list is now ready, and
 * forgets processes that have ended. */
void jit_review(struct jit *jit, void (*offer)(void *context, struct binary *memory),
                void *context);
