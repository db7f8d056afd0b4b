/* Remembers which binary each recently mapped file is. Programs map the same libraries over and
 * over, and checking that a file is unchanged costs much less than opening it. One thread at a
 * time.
 */
#pragma once
#include "agent/process/mappings.h"

/* Set the first two fields, which are borrowed, and leave the rest zero. */
struct recent_files {
    struct system *system;
    struct binaries *binaries;

    /* Private. */
    ARRAY(struct mapping) list; /* Each holds a reference to its binary. */
    struct map by_stamp;        /* The values are indexes into list, plus 1. */
};

/* Returns the mapping with its binary, which the caller must release. */
struct mapping recent_files_open(struct recent_files *files, uint32_t tid,
                                 const struct record_mapping *record);
/* Forgets all files, so that their binaries can expire. The struct can be used again. */
void recent_files_clear(struct recent_files *files);
