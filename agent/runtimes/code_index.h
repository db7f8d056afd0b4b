/* An index of generated functions by address. A new function replaces all that it overlaps, since
 * the runtime must have freed their memory. All zeroes is an empty index. One thread at a time. */
#pragma once
#include <stdint.h>

#include "shared/base/buffer.h"

enum {
    CODE_MAX_NAME_BYTES = 1024
};

/* What a jitdump says about a function beside its name. */
struct code_details {
    ARRAY(struct code_line {
        uint64_t start; /* The offset in the function. A line lasts until the next one starts. */
        uint32_t order; /* Of lines with the same start, the last one in the jitdump counts. */
        uint32_t line;
        uint32_t file; /* The offset of a string in `files`. */
    })
    lines; /* Sorted. */
    struct buffer files, eh_frame;
};

struct code_name {
    uint64_t hash;                /* Of the text and the unwind table. */
    struct code_details *details; /* Owned; NULL if there are none. */
    char text[];
};

struct code_function {
    uint64_t start, end;
    uint64_t name_offset;   /* The offset of its description in the perf map or jitdump. */
    struct code_name *name; /* Owned; NULL until it is needed. */
    uint64_t loaded_ns;     /* When it came to this address, or 0 if that is unknown. */
};

struct code_functions {
    ARRAY(struct code_function) list; /* Sorted and disjoint. */
};

/* A new function goes into the short recent list, which is merged into the other list when it is
 * full. This way an insertion never has to move the whole index. */
struct code_index {
    struct code_functions merged, recent;
};

struct code_name *code_name_create(const char *text, size_t length);
void code_name_add_details(struct code_name *name, struct code_details *details); /* Takes them. */
size_t code_name_bytes(const struct code_name *name);

void code_index_deinit(struct code_index *index); /* Leaves a valid empty index. */
void code_index_free_names(struct code_index *index);
/* Adds a function, and takes ownership of its name. An index that has max_count functions is
 * emptied first, because new code is the most likely to run. */
void code_index_add(struct code_index *index, const struct code_function *function,
                    size_t max_count);
/* Returns the function at an address, or NULL. It is valid until the index changes. */
struct code_function *code_index_find(const struct code_index *index, uint64_t runtime_addr);
size_t code_index_count(const struct code_index *index);
