/* perf's names for the events that need no PMU's description: software, hardware, cache and raw. */
#pragma once
#include <linux/perf_event.h>

#include "shared/base/error.h"

#define EVENT_OFFCPU "offcpu" /* Ours, and not perf's. It is found as context-switches. */

/* Sets type and config; false if the name is none of these. */
bool event_names_find(const char *name, struct perf_event_attr *attr);
/* Fills err for a name that was not found, and returns false. */
bool event_names_explain(const char *name, struct error *err);
