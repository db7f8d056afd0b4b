/* Looks up events and their numbers in three sources: a table of perf's generic event names, the
 * PMU descriptions in sysfs, and the tracepoints in tracefs. Safe from any thread. */
#pragma once
#include "agent/model/plan.h"

#define EVENT_OFFCPU "offcpu" /* farstack's own event. Lookups treat it as context-switches. */

/* Sets attr's type and config if the name is that of a software, hardware, cache or raw event. */
bool event_name_find(const char *name, struct perf_event_attr *attr);
/* Returns the usual name of a software or hardware event, or NULL if it has none. */
const char *event_name_of(uint32_t type, uint64_t config);
/* Fills err with a message for an unknown name, with a suggestion if any, and returns false. */
bool event_name_explain(const char *name, struct error *err);

/* A PMU is a performance monitoring unit. In the functions below, root is the directory that
 * describes the PMUs, normally PMU_SYSFS_DIR. The caller frees any string that they return. */
#define PMU_SYSFS_DIR "/sys/bus/event_source/devices"

bool pmu_read_type(const char *root, const char *pmu, uint32_t *type);
/* Returns the terms that a PMU's named event stands for, such as "event=0x3c,umask=1", or NULL. */
char *pmu_read_alias(const char *root, const char *pmu, const char *name);
/* Returns the first PMU that has an event with this name, or NULL. */
char *pmu_find_alias(const char *root, const char *name);
/* Stores a value in the bits of config, config1 or config2 that the PMU assigns to the field. */
bool pmu_set_field(const char *root, const char *pmu, const char *field, uint64_t value,
                   struct perf_event_attr *attr, struct error *err);

/* Returns the CPUs that can count the event, such as "0-7", or NULL if all of them can. */
char *pmu_read_cpus(const char *root, const struct perf_event_attr *attr);
/* Returns how many calls the processor's last branch record (LBR) holds, or 0 if it has none. */
uint32_t pmu_lbr_depth(const char *root);

/* Looks up a tracepoint's id. If necessary, tracefs is mounted where no other process sees it. */
bool tracepoint_find(const char *subsystem, const char *name, __u64 *id, struct error *err);
/* Finds a field of 4 or 8 bytes in the data of the tracepoint whose path is SUBSYSTEM/NAME. */
bool tracepoint_find_field(const char *path, const char *name, struct raw_field *field,
                           struct error *err);
