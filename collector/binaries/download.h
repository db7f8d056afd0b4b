/* Gets one file from one debuginfod server, through libdebuginfod in a child process.
 *
 * The library takes its servers, limits and cache from the environment, races all servers for the
 * first answer, and remembers misses. A process with an environment and a cache of its own gives
 * each server a separate say, and can be ended at a deadline. Safe from any thread. */
#pragma once
#include "shared/base/error.h"
#include "shared/wire/binary_id.h"

struct download {
    const char *url;
    const struct binary_id *id;
    bool executable;         /* Otherwise the debug file. */
    const char *scratch_dir; /* Created for the library's cache, and removed again. */
    const char *target_path; /* On the same file system. The file replaces it. */
    int64_t stall_ms, total_ms;
    uint64_t max_bytes;
    bool (*is_wanted)(void *context); /* Asked several times a second. */
    void *context;
};

enum download_outcome {
    DOWNLOAD_DONE,
    DOWNLOAD_RELAYED, /* Done, but the server is a collector that has it on an agent's word. */
    DOWNLOAD_NOT_FOUND,
    DOWNLOAD_FAILED,      /* The server answered, but not with this file. */
    DOWNLOAD_UNREACHABLE, /* It would fail any other request too. */
    DOWNLOAD_UNWANTED,
};

/* A program that downloads calls this first in main. In a child it never returns. */
void download_main(int argc, char **argv);

/* Fills err unless the outcome says that the file came or is unwanted. */
enum download_outcome download_run(const struct download *download, struct error *err);

/* Removes a directory of scratch directories, as a crash may have left. */
void download_remove_scratch(const char *dir);
