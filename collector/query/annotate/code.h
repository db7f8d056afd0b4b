/* Reads one function's instructions from the files that a data directory has for a build. */
#pragma once
#include "collector/inspector/inspector.h"

struct code_request {
    const char *data_dir, *build_id, *module, *function;
    const struct location *locations; /* Where the function was sampled, the costliest first. */
    size_t location_count;
};

/* A zeroed struct has no instructions. */
struct function_listing {
    struct disassembly disassembly;
    struct naming naming;
    struct buffer name_strings;
    /* The instructions that belong to the function, in order of offset. */
    ARRAY(struct listed_instruction {
        uint64_t offset;
        const struct instruction *decoded;
        /* The inlined calls there, innermost first. The frame at `own` is the function's. */
        const struct frame *frames;
        size_t own, frame_count;
        const char *target; /* The other function that it calls or jumps to, or NULL. */
    })
    instructions;
};

void function_listing_deinit(struct function_listing *listing);

/* Fills a zeroed listing. If that fails, it has no instructions and err says why. */
bool function_listing_read(struct function_listing *listing, const struct code_request *request,
                           struct error *err);
/* Returns the instruction that was running at a location, which for a return address is the call,
 * or NULL. */
const struct listed_instruction *function_listing_find(const struct function_listing *listing,
                                                       struct location location);
