/* Implements farstack-agent --check, which tests everything that a run needs without sampling. */
#pragma once
#include "agent/main/config.h"

/* Prints one line for each finding, and returns the exit status. */
int check_agent(struct config *config);
