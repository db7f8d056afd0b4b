/* Implements `struct system` for the machine that a recording was made on. It has no information
 * about processes, and it opens a local file only if that is known to be the recorded file. Use it
 * from one thread at a time. */
#pragma once
#include "agent/encode/batch.h"
#include "agent/import/recorded_kernel.h"
#include "agent/import/recording.h"

/* Borrows everything that its public fields point to. */
struct recorded_system {
    struct system interface;
    const struct recording *recording;
    struct recorded_kernel *kernel;
    const char *symfs; /* May be NULL. */

    /* Private. */
    struct map reason_by_path; /* For each path that exists, why its file was not used. */
    struct map reported;       /* The ids of the binaries that were found to be missing. */
    struct buffer examples;    /* The first few missing binaries, as text for the warning. */
    bool misses_kernel_symbols;
};

void recorded_system_init(struct recorded_system *system, const struct recording *recording,
                          struct recorded_kernel *kernel, const char *symfs);
void recorded_system_deinit(struct recorded_system *system);

/* Adds the build-id from the recording's header to a user mapping. Call it before passing the
 * mapping to the pipeline. */
void recorded_system_identify(const struct recorded_system *system, struct record_mapping *mapping);

/* Notes which of a batch's binaries are missing. */
void recorded_system_note_missing(struct recorded_system *system, const struct batch *batch);
/* Logs one warning for all the missing binaries, and one if kernel symbols are missing. */
void recorded_system_report(struct recorded_system *system);
