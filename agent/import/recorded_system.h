/* Implements `struct system` for the recorded machine. It knows nothing about processes, and opens
 * a local file only if that is known to be the recorded file. It is not thread-safe. */
#pragma once
#include "agent/import/importer.h"
#include "agent/import/recorded_kernel.h"
#include "agent/import/recording.h"

struct recorded_system {
    struct system interface;
    struct recorded_kernel *kernel;

    /* Private. */
    const struct recording *recording;
    const char *symfs;         /* May be NULL. */
    struct map reason_by_path; /* For each path that exists, why its file was not used. */
    struct map reported;       /* The ids of the binaries that were found to be missing. */
    struct buffer examples;    /* The first few missing binaries, as text for the warning. */
    bool misses_kernel_symbols;
};

/* Borrows the recording and the setup's pointers, and fails if --kallsyms or --symfs is unusable.
 * system must start zeroed, and needs recorded_system_deinit even after a failure. */
bool recorded_system_init(struct recorded_system *system, const struct recording *recording,
                          const struct importer_setup *setup, struct error *err);
void recorded_system_deinit(struct recorded_system *system);

/* Adds the build-id from the recording's header to a user mapping, before the pipeline gets it. */
void recorded_system_identify(const struct recorded_system *system, struct record_mapping *mapping);

/* Remembers the binaries of a batch for which no local file was found, for a later warning. */
void recorded_system_note_missing(struct recorded_system *system, const struct batch *batch);
/* Logs one warning for all the missing binaries, and one if kernel symbols are missing. */
void recorded_system_report(struct recorded_system *system);
