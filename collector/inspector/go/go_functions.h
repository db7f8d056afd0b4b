/* The part of a Go table that go_table.c, which reads it, shares with go_rules.c. */
#pragma once
#include "collector/inspector/go/go_table.h"

#define GO_MAX_SWITCHES 256 /* Go's runtime calls systemstack from about a hundred places. */

/* A function that runs on the system stack, and the place from which it is called. */
struct stack_switch {
    uint64_t callee_addr, caller_addr;
    uint64_t return_addr; /* 0 if there are several such places. */
};

struct go_table {
    const struct elf_file *file;
    uint32_t magic;
    uint8_t pc_unit, word_bytes, entry_bytes;
    uint64_t function_count, file_count;
    uint64_t text_addr;     /* Function entries are offsets from this address. */
    uint64_t funcdata_addr; /* The offsets of the trees of inlined calls count from this address. */
    struct cursor names, units, files, programs, functions;
    size_t switch_count;
    struct stack_switch switches[GO_MAX_SWITCHES];
};

struct go_function {
    uint64_t start_addr;
    const char *name;
    /* Each is the offset of a program that maps the function's addresses to numbers, or 0. */
    uint32_t frame_sizes, file_numbers, lines, inline_indexes;
    uint32_t first_file;
    uint32_t start_line; /* 0 before Go 1.20. */
    uint8_t flags;
    struct cursor inline_tree;
};

/* Returns where a function starts. The index function_count gives the end of the last one. */
uint64_t go_table_entry_addr(const struct go_table *table, uint64_t index);
bool go_table_read_function(const struct go_table *table, uint64_t index,
                            struct go_function *function);
bool go_table_find_index(const struct go_table *table, uint64_t elf_addr, uint64_t *index);
bool go_table_find_function(const struct go_table *table, uint64_t elf_addr,
                            struct go_function *function);
/* Returns a pc-value program's value at the address, or -1 if it has none. */
int32_t go_table_value_at(const struct go_table *table, const struct go_function *function,
                          uint32_t program, uint64_t elf_addr);

/* Fills table->switches, if this version of Go needs them. */
void go_rules_find_switches(struct go_table *table);
