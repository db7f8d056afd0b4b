/* Stands in for the machine that a recording was made on. It knows nothing of processes, and gives
 * a local file only if that is known to be the recorded one. One thread at a time. */
#pragma once
#include "agent/encode/batch.h"
#include "agent/import/recorded_kernel.h"
#include "agent/import/recording.h"

/* Borrows all that its public fields point to. */
struct recorded_system {
    struct system interface;
    const struct recording *recording;
    struct recorded_kernel *kernel;
    const char *symfs; /* May be NULL. */

    /* Private. */
    struct map reason_by_path; /* Why a file was not used. */
    struct map reported;       /* By id. */
    struct buffer examples;
    bool lacks_kernel_symbols;
};

void recorded_system_init(struct recorded_system *system, const struct recording *recording,
                          struct recorded_kernel *kernel, const char *symfs);
void recorded_system_deinit(struct recorded_system *system);

/* Completes a user mapping with what identifies its file, before the pipeline gets it. */
void recorded_system_identify(const struct recorded_system *system, struct record_mapping *mapping);

/* Notes which of a batch's binaries are missing, for the one report at the end. */
void recorded_system_review(struct recorded_system *system, const struct batch *batch);
void recorded_system_report(struct recorded_system *system);
