/* Each part of a split function has its own FDE, and nothing in the CFI links it to the others. But
 * the parts jump to each other, so this file follows the direct jumps that leave a part. Such a
 * jump is otherwise a tail call, which differs in that its target expects to be called. */
#include "collector/inspector/child/function_code.h"

#include "collector/inspector/child/inference.h"
#include "collector/inspector/code/effects.h"
#include "collector/inspector/code/extent.h"
#include "collector/inspector/code/instructions.h"

enum {
    MAX_DECODED_BYTES = 512 << 10, /* The largest loops of interpreters have about 100 KiB. */
    MAX_THUNK_BYTES = 32,
};

struct search {
    struct image *image;
    struct range parts[FUNCTION_MAX_PARTS];
    size_t count, decoded_bytes;
};

/* Returns the bounds of the code at an address: by its FDE, its symbol or else its instructions. */
static struct range bounds_at(struct image *image, uint64_t elf_addr)
{
    uint64_t start_addr;
    const struct cfi *cfi = image_cfi_at(image, elf_addr, &start_addr);
    if (cfi)
        return *ranges_find(&cfi->functions, elf_addr);
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    if (symbol && symbol->size > 0)
        return (struct range){symbol->start, symbol->start + symbol->size};
    return (struct range){elf_addr, extent_find_end(image_main_file(image), elf_addr)};
}

/* Returns whether the code at the target of a jump goes on with the frame of the jumping code. */
static bool continues_frame(struct image *image, uint64_t target_addr)
{
    uint64_t start_addr;
    struct cfi *cfi = image_cfi_at(image, target_addr, &start_addr);
    if (cfi) {
        struct unwind_rule rule = {0};
        return cfi_rule(cfi, target_addr, &rule) &&
               !inference_is_entry_rule(image_main_file(image)->arch, &rule);
    }
    const struct symbol *symbol = image_symbol_at(image, target_addr);
    return symbol && symbol->size > 0 && symbol_is_cold_part(symbol);
}

static bool is_found(const struct search *search, uint64_t elf_addr)
{
    for (size_t i = 0; i < search->count; i++)
        if (search->parts[i].start <= elf_addr && elf_addr < search->parts[i].end)
            return true;
    return false;
}

static void follow_jumps(struct search *search, struct range part)
{
    const struct elf_file *file = image_main_file(search->image);
    /* A function that only passes its arguments on has left the stack when the real one runs. */
    bool is_thunk = search->count == 1 && part.end - part.start <= MAX_THUNK_BYTES;
    for (uint64_t at = part.start; at < part.end && search->count < FUNCTION_MAX_PARTS &&
                                   search->decoded_bytes < MAX_DECODED_BYTES;) {
        struct effects effects = effects_at(file, at);
        uint64_t target_addr = effects.target_addr;
        at += effects.length;
        search->decoded_bytes += effects.length;
        is_thunk &= effects.flow != FLOW_CALL;
        if ((effects.flow != FLOW_JUMP && effects.flow != FLOW_BRANCH) ||
            is_found(search, target_addr) || !elf_file_is_executable(file, target_addr) ||
            instructions_plt_at(file, target_addr))
            continue;
        if (is_thunk || continues_frame(search->image, target_addr))
            search->parts[search->count++] = bounds_at(search->image, target_addr);
    }
}

struct function_code function_code_find(struct image *image, uint64_t file_offset)
{
    const struct elf_file *file = image_main_file(image);
    struct function_code code = {0};
    uint64_t elf_addr;
    if (!file->arch || !image_to_addr(image, file_offset, &elf_addr))
        return code;
    struct search search = {.image = image, .parts = {bounds_at(image, elf_addr)}, .count = 1};
    for (size_t i = 0; i < search.count && file->has_code; i++)
        follow_jumps(&search, search.parts[i]);
    for (const struct range *part = search.parts; part < search.parts + search.count; part++) {
        uint64_t offset = image_to_offset(image, part->start);
        if (offset != SITE_NO_OFFSET)
            code.parts[code.part_count++] = (struct code_part){offset, part->end - part->start};
    }
    return code;
}
