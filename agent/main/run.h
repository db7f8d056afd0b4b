/* One run of the agent: start, sample or import until the end or a signal, deliver. */
#pragma once
#include "agent/main/config.h"

/* Reports its own failures, and returns the exit status. */
int run_agent(struct config *config);
