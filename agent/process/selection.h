/* Decides which processes a boost selects, by the same rules as the filters of a report. */
#pragma once
#include "agent/process/tracker.h"
#include "shared/wire/boost.h"

/* agent_labels are those that the agent gives to every sample. */
bool boost_selects(const struct boost *boost, const struct labels *agent_labels,
                   const struct process *process);
/* Returns whether the boost sets no condition, or selects a process that is running. */
bool boost_selects_any(const struct boost *boost, const struct labels *agent_labels,
                       const struct tracker *tracker);
