/* Runs the agent: samples or imports until the work ends or a signal arrives, and then delivers the
 * remaining batches. */
#pragma once
#include "agent/main/config.h"

/* Logs any failure, and returns the exit status. */
int run_agent(struct config *config);
