/* farstack-agent --check: tries what a run would need, and samples nothing. */
#pragma once
#include "agent/main/config.h"

/* Prints a line for each finding, and returns the exit status. */
int check_agent(struct config *config);
