/* Where a recorded kernel's code lay, and its symbols: from the user's copy of kallsyms, or from
 * this machine if it runs that kernel. One thread at a time. */
#pragma once
#include "agent/import/header.h"
#include "agent/process/binaries.h"

struct recorded_kernel;

/* Borrows header and binaries. kallsyms_path may be NULL. */
struct recorded_kernel *recorded_kernel_create(const struct header *header,
                                               struct binaries *binaries, const char *kallsyms_path,
                                               struct error *err);
void recorded_kernel_destroy(struct recorded_kernel *kernel); /* Accepts NULL. */

/* Takes a mapping of the kernel or a module. False if it shows the user's kallsyms to be wrong. */
bool recorded_kernel_map(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                         struct error *err);

/* Whether this machine is known to run the same build. */
bool recorded_kernel_runs_here(struct recorded_kernel *kernel);
/* Borrows the kernel or module at an address and sets the offset, or returns NULL. */
struct binary *recorded_kernel_find(struct recorded_kernel *kernel, uint64_t runtime_addr,
                                    uint64_t *offset);
