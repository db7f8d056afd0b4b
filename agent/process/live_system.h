/* Answers the pipeline's questions about the machine that the agent runs on. */
#pragma once
#include "agent/process/binaries.h"

struct live_system;

/* Borrows both. Each of environment_labels has a label's key, and as its value the variable that it
 * is read from. */
struct live_system *live_system_create(struct binaries *binaries,
                                       const struct labels *environment_labels);
void live_system_destroy(struct live_system *live); /* Accepts NULL. */
DEFINE_OWNED(live_system)

struct system *live_system_interface(struct live_system *live);

/* Until this succeeds every kernel address is unknown. False if the kernel hides them. */
bool live_system_map_kernel(struct live_system *live);
