/* Implements struct system for the machine that the agent runs on, mostly by reading /proc. */
#pragma once
#include "agent/process/binaries.h"

/* Borrows both arguments. environment_labels maps label keys to environment variables' names. */
struct live_system *live_system_create(struct binaries *binaries,
                                       const struct labels *environment_labels);
void live_system_destroy(struct live_system *live); /* Accepts NULL. */
DEFINE_OWNED(live_system)

struct system *live_system_interface(struct live_system *live);

/* Finds the addresses of the kernel and its modules, so that kernel frames can be named. Returns
 * false if the kernel hides them. */
bool live_system_map_kernel(struct live_system *live);
