#include "collector/inspector/child/inference.h"

#include "collector/inspector/code/instructions.h"

/* A function that has not made a frame within this many bytes is taken to have none. */
#define MAX_PROLOGUE_BYTES 128

void inference_deinit(struct inference *inference)
{
    return_paths_deinit(&inference->paths);
}

bool inference_is_entry_rule(const struct arch *arch, const struct unwind_rule *rule)
{
    return rule->cfa.how == RULE_REGISTER && rule->cfa.base == arch->sp &&
           rule->cfa.offset == (arch->lr == ARCH_NO_REGISTER ? arch->word_bytes : 0) &&
           rule->return_address.how != RULE_UNDEFINED && rule->register_count == 0 &&
           !rule->is_signal_frame;
}

bool inference_refutes_cfi(struct inference *inference, const struct cfi *cfi, uint64_t elf_addr,
                           const struct unwind_rule *rule)
{
    const struct elf_file *file = image_main_file(inference->image);
    if (!file->arch || !file->has_code || !inference_is_entry_rule(file->arch, rule))
        return false;
    const struct range *function = ranges_find(&cfi->functions, elf_addr);
    if (!function->value)
        return false;
    if (function != inference->scanned || elf_addr < inference->scanned_addr) {
        inference->scanned = function;
        inference->scanned_addr = function->start;
        inference->has_frame = false;
    }
    uint64_t end_addr = MIN(elf_addr, function->start + MAX_PROLOGUE_BYTES);
    while (!inference->has_frame && inference->scanned_addr < end_addr) {
        struct effects effects = effects_at(file, inference->scanned_addr);
        inference->has_frame = effects_write(&effects, file->arch->sp);
        inference->scanned_addr += effects.length;
    }
    return inference->has_frame;
}

static enum landmark landmark_at(void *context, uint64_t elf_addr)
{
    struct image *image = context;
    const struct elf_file *file = image_main_file(image);
    if (instructions_plt_at(file, elf_addr))
        return LANDMARK_ENTRY;
    uint64_t function_addr;
    struct cfi *cfi = image_cfi_at(image, elf_addr, &function_addr);
    if (cfi && function_addr == elf_addr) {
        struct unwind_rule rule = {0};
        bool is_entry =
            cfi_rule(cfi, elf_addr, &rule) && inference_is_entry_rule(file->arch, &rule);
        return is_entry ? LANDMARK_ENTRY : LANDMARK_BOUNDARY;
    }
    /* A symbol without a size may be a label inside a function. */
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    const struct symbol *previous = image_symbol_at(image, elf_addr - 1);
    bool starts = symbol && symbol->size > 0 && symbol->start == elf_addr;
    bool ends = previous && previous->size > 0 && previous->start + previous->size == elf_addr;
    return starts || ends ? LANDMARK_BOUNDARY : LANDMARK_NONE;
}

bool inference_rule(struct inference *inference, uint64_t elf_addr, bool is_return,
                    struct unwind_rule *rule)
{
    struct image *image = inference->image;
    const struct elf_file *file = image_main_file(image);
    memset(rule, 0, sizeof *rule);
    if (!file->arch || !file->has_code)
        return false;
    rule->source = RULE_FROM_CODE;
    if (!is_return && instructions_rule(file, elf_addr, rule))
        return true;
    inference->paths.file = file;
    inference->paths.landmark_at = landmark_at;
    inference->paths.context = image;
    bool has_rule = return_paths_rule(&inference->paths, elf_addr + is_return, is_return, rule);
    if (has_rule && rule->source == RULE_FROM_CODE)
        return true;
    struct unwind_rule from_entry = {.source = RULE_FROM_CODE};
    if (!image_infer_rule(image, elf_addr, is_return, &from_entry))
        return has_rule;
    *rule = from_entry;
    return true;
}
