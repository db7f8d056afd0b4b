/* Infers unwind rules from an image's instructions, where its CFI is missing or wrong. */
#pragma once
#include "collector/inspector/child/image.h"
#include "collector/inspector/code/return_paths.h"

/* The work that the sites of one request share. To initialise it, zero it and set the image. */
struct inference {
    struct image *image;
    struct return_paths paths;
    /* The latest function with an empty FDE, how far its code has been read, and whether that code
     * moves the stack pointer. */
    const struct range *scanned;
    uint64_t scanned_addr;
    bool has_frame;
};

void inference_deinit(struct inference *inference);

/* Returns whether this is the rule of a function that has just been called. */
bool inference_is_entry_rule(const struct arch *arch, const struct unwind_rule *rule);

/* Returns whether the rule comes from an FDE that describes no frame, although the function has
 * made one before the address. Assembly code gets such FDEs from macros that only emit
 * .cfi_startproc and .cfi_endproc. */
bool inference_refutes_cfi(struct inference *inference, const struct cfi *cfi, uint64_t elf_addr,
                           const struct unwind_rule *rule);

/* Overwrites `rule`, and returns false if the instructions do not determine one. For a return
 * address, elf_addr is the last byte of the call. */
bool inference_rule(struct inference *inference, uint64_t elf_addr, bool is_return,
                    struct unwind_rule *rule);
