/* Lists the runtimes that a run would meet, without sampling anything. One thread at a time. */
#pragma once
#include "agent/process/procfs.h"
#include "agent/runtimes/runtime.h"

/* The runtime in one file. */
struct surveyed_runtime {
    const struct runtime *runtime;
    struct runtime_build build;
    char *path;
    uint64_t code_shift; /* The ELF address of its code, less the offset in the file. */
    unsigned process_count;
    bool has_closed_memory; /* The agent may not read the memory of one of those processes. */
};

/* All zeroes is an empty list. */
struct survey {
    ARRAY(struct surveyed_runtime) runtimes;
};

void survey_deinit(struct survey *survey);

/* Adds the runtimes that these processes have loaded. */
void survey_processes(struct survey *survey, const struct pids *pids);
/* Adds the runtimes in a command's program, or in its script's interpreter, and in the libraries
 * that the dynamic loader lists for that. The program is not started. */
void survey_command(struct survey *survey, const char *command);
