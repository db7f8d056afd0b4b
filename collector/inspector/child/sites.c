#include "collector/inspector/child/sites.h"

#include "collector/inspector/child/inference.h"
#include "collector/inspector/code/instructions.h"
#include "collector/inspector/code/trampolines.h"
#include "collector/inspector/protocol.h"
#include "shared/base/map.h"

enum {
    LOADER_STUB_BYTES = 128, /* This covers _start and _dl_start_user in glibc's dynamic loader. */
    PROGRAM_STUB_BYTES = 32, /* This covers a C runtime's _start up to its first call. */
};

/* Returns whether an address without CFI is in the code at the ELF entry point. The kernel starts
 * that code, so it has no caller. */
static bool is_in_entry_stub(struct image *image, uint64_t elf_addr, bool is_return)
{
    const struct elf_file *file = image_main_file(image);
    uint64_t entry_addr = file->header.e_entry, function_addr;
    if (entry_addr == 0 || elf_addr - entry_addr >= LOADER_STUB_BYTES)
        return false;
    for (uint64_t at = entry_addr; at < elf_addr; at++)
        if (image_cfi_at(image, at, &function_addr))
            return false;
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    /* Old linkers point a library's entry at its first function, which is an ordinary one. Only the
     * dynamic loader, which depends on no other library, really starts at its entry point. */
    if (file->header.e_type == ET_DYN && !file->has_interpreter)
        return !elf_file_dynamic_value(file, DT_NEEDED) &&
               (!symbol || symbol->size == 0 || symbol->start == entry_addr);
    if (symbol)
        return symbol->start == entry_addr;
    return elf_addr == entry_addr || (is_return && elf_addr - entry_addr < PROGRAM_STUB_BYTES);
}

/* Finds the function, the preceding call and the unwind rule for the address in `site`. Returns
 * false if there is no unwind rule. */
static bool describe(struct inference *inference, struct code_site *site, struct unwind_rule *rule)
{
    struct image *image = inference->image;
    const struct elf_file *file = image_main_file(image);
    uint64_t elf_addr, function_addr, target_addr = 0;
    if (!image_to_addr(image, (site->offset & ~SITE_WITHOUT_CFI) - site->is_return, &elf_addr))
        return false;
    if (site->is_return)
        site->follows_call = instructions_follow_call(file, elf_addr + 1, &target_addr);
    if (target_addr) {
        site->call_target = image_to_offset(image, target_addr);
        site->calls_cfi = image_cfi_at(image, target_addr, &function_addr) &&
                          !instructions_plt_at(file, target_addr);
    }
    memset(rule, 0, sizeof *rule);
    struct cfi *cfi = image_cfi_at(image, elf_addr, &function_addr);
    if (cfi)
        site->function_start = image_to_offset(image, function_addr);
    if (trampolines_rule(file, elf_addr + site->is_return, site->is_return, rule)) {
        /* makecontext writes a return address that follows no call, but is still valid. */
        if (site->follows_call == TRISTATE_NO && !rule->is_signal_frame)
            site->follows_call = TRISTATE_UNKNOWN;
        return true;
    }
    /* Go's own table beats its CFI, as it shows where stacks end and where they are switched. */
    const struct go_table *go = image_go_table(image);
    if (go && go_table_rule(go, elf_addr, rule, &function_addr)) {
        site->function_start = image_to_offset(image, function_addr);
        return true;
    }
    if (cfi) {
        if (!cfi_rule(cfi, elf_addr, rule))
            return false;
        if (!(site->offset & SITE_WITHOUT_CFI) &&
            !inference_refutes_cfi(inference, cfi, elf_addr, rule))
            return true;
        if (inference_rule(inference, elf_addr, site->is_return, rule))
            return true;
        memset(rule, 0, sizeof *rule);
        rule->source = RULE_GUESSED;
        return cfi_rule(cfi, elf_addr, rule);
    }
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    if (symbol)
        site->function_start = image_to_offset(image, symbol->start);
    if (file->arch && is_in_entry_stub(image, elf_addr, site->is_return)) {
        rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = file->arch->sp};
        return true;
    }
    return inference_rule(inference, elf_addr, site->is_return, rule);
}

void sites_write(struct buffer *out, struct image *image, const struct location *locations,
                 size_t count)
{
    SCOPED(inference) inference = {.image = image};
    SCOPED(map) rule_numbers = {0};
    SCOPED_BUFFER packed = {0};
    for (size_t i = 0; i < count; i++) {
        struct code_site site = {locations[i].offset, locations[i].is_return, .rule = -1};
        site.function_start = site.call_target = SITE_NO_OFFSET;
        struct unwind_rule rule;
        size_t known_rules = rule_numbers.count;
        if (describe(&inference, &site, &rule)) {
            packed.size = 0;
            protocol_write_rule(&packed, &rule);
            uint64_t *number = map_slot(&rule_numbers, map_key_of_bytes(packed.data, packed.size));
            if (*number == 0)
                *number = known_rules + 1;
            site.rule = (int32_t)(*number - 1);
        }
        buffer_append(out, &site, sizeof site);
        if (site.rule == (int32_t)known_rules) /* This is the first site to use the rule. */
            buffer_append(out, packed.data, packed.size);
    }
}
