/* Says which capabilities the agent has, so that it can explain a refusal. Safe from any thread. */
#pragma once
#include <linux/capability.h>
#include <stdbool.h>

bool capability_is_held(unsigned capability);
/* Returns false if the kernel is older than the capability. */
bool capability_exists(unsigned capability);
