/* A copy of /proc/kallsyms in memory. */
#pragma once
#include "shared/base/buffer.h"

struct kallsyms_symbol {
    uint64_t runtime_addr;
    const char *name;
    const char *module; /* Empty for the kernel's own. */
    char type;
};

struct kallsyms {
    ARRAY(struct kallsyms_symbol) symbols; /* Without those whose address is hidden. */
    struct buffer text;
};

bool kallsyms_read(struct kallsyms *kallsyms, const char *path, struct error *err);
void kallsyms_deinit(struct kallsyms *kallsyms);

/* The address of one of the kernel's own symbols, or 0. */
uint64_t kallsyms_find(const struct kallsyms *kallsyms, const char *name);
/* The lowest and highest address of a module's functions, or false if it has none. */
bool kallsyms_span(const struct kallsyms *kallsyms, const char *module, uint64_t *first_addr,
                   uint64_t *last_addr);
/* An unnamed file with the wire format's list of a module's functions in a range, or -1. */
int kallsyms_open_list(const struct kallsyms *kallsyms, const char *module, uint64_t base_addr,
                       uint64_t size);
