/* Finds the fields of the kernel's tasks that the walker reads, without BTF or headers. */
#pragma once
#include "agent/runtimes/walker/settings.h"
#include "shared/base/error.h"

/* Call it from the main thread. */
bool task_layout_find(struct task_layout *layout, struct error *err);
