#include "collector/inspector/code/extent.h"

#include "collector/inspector/code/effects.h"

enum {
    MAX_FUNCTION_BYTES = 64 << 10,
    MAX_JUMP_BYTES = 1024, /* A jump that goes further is taken to be a tail call. */
};

uint64_t extent_find_end(const struct elf_file *file, uint64_t start_addr)
{
    uint64_t at = start_addr, furthest_addr = start_addr;
    while (at - start_addr < MAX_FUNCTION_BYTES) {
        struct effects effects = effects_at(file, at);
        at += effects.length;
        if (effects.flow == FLOW_BRANCH ||
            (effects.flow == FLOW_JUMP && effects.target_addr - at < MAX_JUMP_BYTES))
            furthest_addr = MAX(furthest_addr, effects.target_addr);
        bool ends_path =
            effects.flow != FLOW_NEXT && effects.flow != FLOW_BRANCH && effects.flow != FLOW_CALL;
        if (ends_path && furthest_addr < at)
            break;
    }
    return at;
}
