/* The options that say what to sample, which `farstack record` hands on to the agent. */
#pragma once
#include "shared/options/options.h"

extern const struct option_spec sampling_options[];
/* Those that only make sense for a running system, and those only for a recording. */
extern const struct option_spec live_options[];
extern const struct option_spec import_options[];
