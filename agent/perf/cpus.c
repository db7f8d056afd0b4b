#include "agent/perf/cpus.h"

#include <sys/stat.h>
#include <unistd.h>

#include "shared/base/files.h"

#define CPU_SYSFS_DIR "/sys/devices/system/cpu"

void cpus_deinit(struct cpus *cpus)
{
    ARRAY_FREE(cpus->list);
}

bool cpus_contain(const struct cpus *cpus, int cpu)
{
    ARRAY_EACH (member, cpus->list)
        if (*member == cpu)
            return true;
    return false;
}

void cpus_parse(const char *text, struct cpus *cpus)
{
    for (char *end; text && *text; text = *end == ',' ? end + 1 : NULL) {
        long first = strtol(text, &end, 10);
        long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long cpu = first; cpu <= last; cpu++)
            ARRAY_PUSH(cpus->list, (int)cpu);
    }
}

static void list_cpus(const char *state, struct cpus *cpus)
{
    AUTO_FREE char *text = file_read_line(CPU_SYSFS_DIR "/%s", state)
                               ?: string_format("0-%ld", sysconf(_SC_NPROCESSORS_ONLN) - 1);
    cpus_parse(text, cpus);
}

void cpus_list_present(struct cpus *cpus)
{
    list_cpus("present", cpus);
}

void cpu_watch_deinit(struct cpu_watch *watch)
{
    map_deinit(&watch->lives);
}

/* The kernel makes this directory anew, under a new inode number, each time that the CPU starts.
 * That shows a CPU that left and returned between two polls, as in a suspend, without waking it. */
static uint64_t life_of(int cpu)
{
    char path[sizeof CPU_SYSFS_DIR + 32];
    snprintf(path, sizeof path, CPU_SYSFS_DIR "/cpu%d/topology", cpu);
    struct stat status;
    return stat(path, &status) == 0 ? status.st_ino : UINT64_MAX;
}

void cpu_watch_poll(struct cpu_watch *watch, struct cpus *arrivals)
{
    SCOPED(cpus) online = {0};
    list_cpus("online", &online);
    struct map lives = {0};
    ARRAY_EACH (cpu, online.list) {
        uint64_t life = life_of(*cpu);
        map_put(&lives, MAP_KEY(0, *cpu), life);
        if (life != map_get(&watch->lives, MAP_KEY(0, *cpu)))
            ARRAY_PUSH(arrivals->list, *cpu);
    }
    map_deinit(&watch->lives);
    watch->lives = lives;
}

void cpu_watch_forget(struct cpu_watch *watch, int cpu)
{
    map_remove(&watch->lives, MAP_KEY(0, cpu));
}
