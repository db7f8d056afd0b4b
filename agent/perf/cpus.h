/* Lists of CPUs, and which have come online. One thread for each watch. */
#pragma once
#include "shared/base/map.h"
#include "shared/base/memory.h"

/* All zeroes is an empty list. */
struct cpus {
    ARRAY(int) list;
};

void cpus_deinit(struct cpus *cpus);
bool cpus_contain(const struct cpus *cpus, int cpu);

/* These append. The text reads like "0-3,8", and may be NULL. */
void cpus_parse(const char *text, struct cpus *cpus);
void cpus_list_present(struct cpus *cpus); /* Online or not. */

/* All zeroes has seen no CPU. */
struct cpu_watch {
    struct map lives; /* By CPU: a number that changes each time that it comes online. */
};

void cpu_watch_deinit(struct cpu_watch *watch);
/* Appends the CPUs that have come online since the last call, however briefly they were away. */
void cpu_watch_poll(struct cpu_watch *watch, struct cpus *arrivals);
/* Has the next poll report that CPU again. */
void cpu_watch_forget(struct cpu_watch *watch, int cpu);
