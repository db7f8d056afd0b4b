/* Generated functions by address. A later one replaces all that it overlaps, since its memory can
 * only have been theirs. All zeroes is an empty index. One thread at a time. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

struct code_name {
    uint64_t hash;
    char text[];
};

struct code_function {
    uint64_t start, end;
    uint64_t name_offset;   /* Where its file has the name. */
    struct code_name *name; /* Owned; NULL until it is needed. */
};

struct code_functions {
    ARRAY(struct code_function) list; /* Sorted and disjoint. */
};

/* Additions go into a short list that is merged now and then, so none moves the whole index. */
struct code_index {
    struct code_functions settled, recent;
};

struct code_name *code_name_create(const char *text, size_t length);

void code_index_deinit(struct code_index *index); /* Leaves it empty. */
void code_index_add(struct code_index *index, const struct code_function *function);
/* Valid until the next change. */
struct code_function *code_index_find(const struct code_index *index, uint64_t runtime_addr);
size_t code_index_count(const struct code_index *index);
