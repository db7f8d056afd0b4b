/* The options that say what to sample. `farstack record` and `farstack import` pass them on to the
 * agent, so both programs need them. */
#pragma once
#include "shared/options/options.h"

extern const struct option_spec sampling_options[];
/* live_options apply only to a running system, and import_options only to a recording. */
extern const struct option_spec live_options[];
extern const struct option_spec import_options[];
