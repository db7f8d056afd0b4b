/* A library that holds up a program's start until the agent above it has read its mappings. Each
 * mapping wakes the agent's sampler, so it has read them when it is asleep again. */
#include <glob.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct task {
    char name[16], state;
    int parent;
};

static struct task read_task(const char *folder)
{
    char path[256];
    snprintf(path, sizeof path, "%s/stat", folder);
    struct task task = {0};
    FILE *file = fopen(path, "re");
    if (!file)
        return task;
    if (fscanf(file, "%*d (%15[^)]) %c %d", task.name, &task.state, &task.parent) != 3)
        task = (struct task){0};
    fclose(file);
    return task;
}

static bool has_busy_sampler(int pid)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*", pid);
    glob_t threads = {0};
    glob(pattern, 0, NULL, &threads);
    bool is_busy = false;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        struct task thread = read_task(threads.gl_pathv[i]);
        is_busy |= strcmp(thread.name, "sampler") == 0 && thread.state != 'S';
    }
    globfree(&threads);
    return is_busy;
}

__attribute__((constructor)) static void await_agent(void)
{
    for (int pid = getppid(); pid > 1;) {
        char folder[32];
        snprintf(folder, sizeof folder, "/proc/%d", pid);
        struct task process = read_task(folder);
        if (strcmp(process.name, "farstack-agent") == 0) {
            while (has_busy_sampler(pid))
                usleep(1000);
            return;
        }
        pid = process.parent;
    }
}
