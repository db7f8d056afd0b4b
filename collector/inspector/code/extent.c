#include "collector/inspector/code/extent.h"

#include "collector/inspector/code/effects.h"

enum {
    MAX_FUNCTION_BYTES = 64 << 10,
    MAX_SWEEP_BYTES = 16 << 20, /* Decoding this much takes about a second. */
    MAX_FUNCTIONS = 1 << 19,    /* Any byte that is no instruction counts as a function. */
    MAX_JUMP_BYTES = 1024,      /* A jump that goes further is taken to be a tail call. */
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

static bool has_room(const struct extents *extents)
{
    return extents->functions.list.count < MAX_FUNCTIONS;
}

static void sweep(struct extents *extents, const struct elf_file *file, const struct range *code)
{
    for (uint64_t at = code->start; at < code->end && has_room(extents);) {
        uint64_t covered_addr = at;
        for (struct effects next; at < code->end && (next = effects_at(file, at)).is_padding;)
            at += next.length;
        uint64_t start_addr = at;
        at = extent_find_end(file, start_addr);
        ranges_add(&extents->functions, covered_addr, MIN(at, code->end), start_addr);
    }
    ranges_sort(&extents->functions);
}

uint64_t extents_find_start(struct extents *extents, const struct elf_file *file,
                            const struct range *code, uint64_t elf_addr)
{
    uint64_t code_bytes = code->end - code->start;
    if (!ranges_find(&extents->functions, elf_addr) && has_room(extents) &&
        code_bytes <= MAX_SWEEP_BYTES - extents->swept_bytes) {
        extents->swept_bytes += code_bytes;
        sweep(extents, file, code);
    }
    const struct range *function = ranges_find(&extents->functions, elf_addr);
    return function ? MIN(function->value, elf_addr) : elf_addr;
}
