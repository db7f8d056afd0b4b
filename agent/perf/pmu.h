/* The kernel's performance monitoring units, as sysfs describes them. Safe from any thread. */
#pragma once
#include <linux/perf_event.h>
#include <stdint.h>

#include "shared/base/error.h"

#define PMU_SYSFS_DIR "/sys/bus/event_source/devices"

/* root is PMU_SYSFS_DIR or the like. All returned text is the caller's to free. */

bool pmu_read_type(const char *root, const char *pmu, uint32_t *type);
/* The terms that a named event stands for, such as "event=0x3c,umask=0x01", or NULL. */
char *pmu_read_alias(const char *root, const char *pmu, const char *name);
/* The first PMU that has an event of that name, or NULL. */
char *pmu_find_alias(const char *root, const char *name);
/* Puts a value in the bits of config, config1 or config2 that the PMU gives the field. */
bool pmu_set_field(const char *root, const char *pmu, const char *field, uint64_t value,
                   struct perf_event_attr *attr, struct error *err);

/* The CPUs that can count the event, such as "0-7", or NULL if all can. */
char *pmu_read_cpus(const char *root, const struct perf_event_attr *attr);
/* How many calls the LBR holds, or 0 if there is none. */
uint32_t pmu_lbr_depth(const char *root);
