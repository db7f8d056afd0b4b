/* The exports that feed compilers; see docs/pgo.md. Each needs the context's profile with the
 * detail PROFILE_LINES. */
#pragma once
#include "collector/query/reports/context.h"

/* These write the profile of the binary that --module names. */
report_handler write_llvm_sample, write_bolt;
