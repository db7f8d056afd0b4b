/* Where the running kernel's code lies, and its symbols. */
#pragma once
#include "agent/process/binaries.h"

struct kernel_range {
    uint64_t start, end;
    struct binary *binary;
};

/* One thread at a time. All zeroes knows no address. */
struct kernel_map {
    struct binaries *binaries;
    struct kernel_range core;
    ARRAY(struct kernel_range) modules;
    int64_t modules_read_ms;
};

/* False if the kernel hides its addresses from us. */
bool kernel_map_init(struct kernel_map *map, struct binaries *binaries);
void kernel_map_deinit(struct kernel_map *map);

/* Borrows the kernel or module at an address and sets the offset, or returns NULL. */
struct binary *kernel_map_find(struct kernel_map *map, uint64_t runtime_addr, uint64_t *offset);

/* Lists BPF programs and trampolines, without sizes. */
void kernel_list_functions(symbol_visitor *visit, void *context);

/* An unnamed file with the symbol list of the kernel or a module, or -1. Safe from any thread. */
int kernel_open_symbols(const struct binary *binary, struct error *err);
