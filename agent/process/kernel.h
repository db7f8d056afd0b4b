/* Locates the code of the running kernel and its modules, and lists their symbols. */
#pragma once
#include "agent/process/binaries.h"

struct kernel_range {
    uint64_t start, end;
    struct binary *binary;
};

/* One thread at a time. All zeroes is a valid map, in which no address is found. */
struct kernel_map {
    struct binaries *binaries;
    struct kernel_range core;
    ARRAY(struct kernel_range) modules;
    int64_t modules_checked_ms;
    uint64_t uevent_count; /* The kernel's count when the modules were read, or 0 if unknown. */
};

/* Returns false if the kernel hides its addresses from the agent. */
bool kernel_map_init(struct kernel_map *map, struct binaries *binaries);
void kernel_map_deinit(struct kernel_map *map);

/* Returns the kernel or module at an address (borrowed) or NULL, and sets the offset in it. */
struct binary *kernel_map_find(struct kernel_map *map, uint64_t runtime_addr, uint64_t *offset);

/* Lists BPF programs and trampolines. Their sizes are unknown. */
void kernel_list_functions(symbol_visitor *visit, void *context);

/* Returns a temporary file with the symbols of the kernel or a module, or -1. Thread-safe. */
int kernel_open_symbols(const struct binary *binary, struct error *err);
