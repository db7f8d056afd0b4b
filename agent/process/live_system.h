/* Implements struct system for the machine that the agent runs on, mostly by reading /proc. */
#pragma once
#include "agent/process/binaries.h"

struct live_system;

/* Borrows both arguments. In each of environment_labels, the key is a label's key and the value is
 * the name of the environment variable to read it from. */
struct live_system *live_system_create(struct binaries *binaries,
                                       const struct labels *environment_labels);
void live_system_destroy(struct live_system *live); /* Accepts NULL. */
DEFINE_OWNED(live_system)

struct system *live_system_interface(struct live_system *live);

/* Locates the kernel's code. Until this succeeds, every kernel address is unknown. Returns false if
 * the kernel hides its addresses. */
bool live_system_map_kernel(struct live_system *live);
