/* One run of the agent: start, sample until the target ends or we are told to stop, deliver. */
#pragma once
#include "agent/config.h"

/* Reports its own failures, and returns the exit status. */
int run_agent(struct config *config);
