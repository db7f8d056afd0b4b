/* Turns a position in a script's source into a line. V8 has no table for that until a program asks
 * for a backtrace, so the agent counts the lines of the source, which never leaves the host.
 *
 * The cache keeps only a count for each block of a source, so a lookup reads one block again. It is
 * emptied when it exceeds its budget. One thread at a time. */
#pragma once
#include "agent/process/memory.h"
#include "shared/base/map.h"

struct node_source {
    struct map_key key; /* It differs for any two scripts. */
    uint64_t runtime_addr;
    uint32_t length;
    bool is_wide;
};

struct node_lines;

struct node_lines *node_lines_create(void);
void node_lines_destroy(struct node_lines *lines); /* Accepts NULL. */

/* Returns the line, counted from 1, or 0 if the source cannot be read. */
uint32_t node_lines_find(struct node_lines *lines, struct process_memory *memory,
                         const struct node_source *source, uint32_t position);
/* Drops the counts of a source that may have moved while it was read. */
void node_lines_forget(struct node_lines *lines, const struct node_source *source);
