/* What reports advise about missing names: a runtime's flags, and a distribution's debuginfod. */
#pragma once
#include <stdbool.h>

/* What would name the generated code of a program whose runtime is not known. */
extern const char advice_for_any_runtime[];

/* Returns what would name a runtime's generated code, given the file name of a program or library,
 * or NULL if that is not a known runtime's. */
const char *advice_for_runtime(const char *file_name);

/* Returns the public debuginfod server of the distribution with this ID in os-release, or NULL.
 * farstack only mentions these servers, and never contacts one unless it is told to. */
const char *advice_debuginfod_of(const char *distribution);
/* This server passes requests on to those of many distributions. */
#define ADVICE_FEDERATED_DEBUGINFOD "https://debuginfod.elfutils.org"

/* Returns whether a distribution's package may have installed a file at this path. */
bool advice_is_packaged(const char *path);
