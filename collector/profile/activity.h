/* Tells a runtime's housekeeping from the program's own work, by the names of functions and
 * threads. schema/examples/activities.sql has the same rules. */
#pragma once
#include "collector/profile/profile.h"

enum activity {
    ACTIVITY_PROGRAM,
    ACTIVITY_GC,
    ACTIVITY_COMPILER, /* Parsing and compiling, to bytecode or to machine code. */
    ACTIVITY_VM, /* What else HotSpot's VM thread does, such as safepoints and thread dumps. */
    ACTIVITY_COUNT,
};

extern const char *const activity_names[ACTIVITY_COUNT];

/* These return ACTIVITY_PROGRAM if no rule knows the name. */
enum activity activity_of_function(const struct profile *profile, uint32_t function);
enum activity activity_of_thread(const char *name);

/* Returns the activity of each node's stack, which the caller frees. The innermost frame that has a
 * rule decides, unless it has called back into the program's language, as for a finalizer. */
enum activity *activity_of_nodes(const struct profile *profile);
