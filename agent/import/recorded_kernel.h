/* Maps the kernel addresses in a recording to the kernel or a module, and supplies their symbols,
 * from --kallsyms or from this machine if it runs the same kernel. It is not thread-safe. */
#pragma once
#include "agent/import/header.h"
#include "agent/process/binaries.h"

struct recorded_kernel;

/* Borrows header and binaries. kallsyms_path may be NULL. */
struct recorded_kernel *recorded_kernel_create(const struct header *header,
                                               struct binaries *binaries, const char *kallsyms_path,
                                               struct error *err);
void recorded_kernel_destroy(struct recorded_kernel *kernel); /* Accepts NULL. */

/* Adds a kernel or module mapping. Fails if --kallsyms turns out to be from another kernel. */
bool recorded_kernel_map(struct recorded_kernel *kernel, const struct record_mapping *mapping,
                         struct error *err);

/* Returns whether this machine is known to run the same build of the kernel. */
bool recorded_kernel_runs_here(struct recorded_kernel *kernel);
/* Returns the kernel or module at an address and sets offset, or NULL. The result is borrowed. */
struct binary *recorded_kernel_find(struct recorded_kernel *kernel, uint64_t runtime_addr,
                                    uint64_t *offset);
