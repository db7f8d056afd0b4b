/* Infers the unwind rule for an address from the code that leads from there to a return. This needs
 * neither symbols nor the start of the function, so it suits stripped assembly code. */
#pragma once
#include "collector/inspector/code/frame_formula.h"
#include "shared/base/map.h"

/* What the file's symbols and tables say about an address. */
enum landmark {
    LANDMARK_NONE,
    LANDMARK_BOUNDARY, /* A function or a part of one starts here. */
    LANDMARK_ENTRY,    /* A PLT stub or a function with CFI starts here, and expects a call. */
};

/* To initialise the struct, zero it and set the first three members. One struct decodes a limited
 * number of instructions in all, and gives no rules after that. */
struct return_paths {
    const struct elf_file *file;
    enum landmark (*landmark_at)(void *context, uint64_t elf_addr);
    void *context;

    size_t decoded_count;
    /* The code that can be reached from the latest address that was not in it already. */
    ARRAY(struct path_node) nodes;
    struct map node_numbers; /* address -> index in `nodes`, plus one */
    ARRAY(struct frame_formula) formulas;
};

void return_paths_deinit(struct return_paths *paths);

/* Fills a zeroed rule for the instruction that starts at the address, or, if is_return is set, for
 * the call that ends there. The rule's source is RULE_FROM_CODE or RULE_GUESSED. Returns false if
 * there is no rule. Asking for addresses in ascending order saves most of the work. */
bool return_paths_rule(struct return_paths *paths, uint64_t elf_addr, bool is_return,
                       struct unwind_rule *rule);
