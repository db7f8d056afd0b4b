#include "collector/inspector/child/sampled_code.h"

void sampled_code_deinit(struct sampled_code *code)
{
    ARRAY_EACH (function, code->functions) {
        ARRAY_FREE((*function)->instructions);
        free(*function);
    }
    ARRAY_FREE(code->functions);
    map_deinit(&code->by_symbol);
}

static struct sampled_instruction *instruction_holding(const struct sampled_function *function,
                                                       uint64_t elf_addr)
{
    size_t count = ARRAY_COUNT_THROUGH(function->instructions, elf_addr);
    struct sampled_instruction *found = count ? &function->instructions.items[count - 1] : NULL;
    return found && elf_addr - found->elf_addr < found->length ? found : NULL;
}

/* A block starts at the target of a direct jump, and after any jump or return. A call does not end
 * one. The targets of a jump table are known only from taken branches. */
static void decode(const struct elf_file *file, struct sampled_function *function)
{
    const struct symbol *symbol = function->symbol;
    uint64_t size = MIN(symbol->size, elf_file_read(file, symbol->start).left);
    bool starts_block = true;
    for (uint64_t at = symbol->start; at - symbol->start < size;) {
        struct effects effects = effects_at(file, at);
        bool is_direct =
            effects.flow == FLOW_BRANCH || effects.flow == FLOW_JUMP || effects.flow == FLOW_CALL;
        struct sampled_instruction instruction = {.elf_addr = at,
                                                  .target_addr =
                                                      is_direct ? effects.target_addr : 0,
                                                  .length = MAX(effects.length, 1),
                                                  .flow = effects.flow,
                                                  .starts_block = starts_block};
        ARRAY_PUSH(function->instructions, instruction);
        starts_block = effects.flow != FLOW_NEXT && effects.flow != FLOW_CALL;
        at += instruction.length;
    }
    ARRAY_EACH (jump, function->instructions) {
        struct sampled_instruction *target = instruction_holding(function, jump->target_addr);
        if (target && jump->flow != FLOW_CALL)
            target->starts_block = true;
    }
}

struct code_place sampled_code_find(struct sampled_code *code, uint64_t file_offset)
{
    uint64_t elf_addr;
    if (file_offset == BRANCH_ELSEWHERE || !image_to_addr(code->image, file_offset, &elf_addr))
        return (struct code_place){0};
    const struct symbol *symbol = image_symbol_at(code->image, elf_addr);
    if (!symbol || symbol->is_plt_stub || symbol->size == 0)
        return (struct code_place){0};
    struct map_key key = MAP_KEY((uintptr_t)symbol, 0);
    struct sampled_function *function = map_get_pointer(&code->by_symbol, key);
    if (!function) {
        function = NEW(struct sampled_function);
        function->symbol = symbol;
        decode(image_main_file(code->image), function);
        ARRAY_PUSH(code->functions, function);
        map_put_pointer(&code->by_symbol, key, function);
    }
    struct sampled_instruction *instruction = instruction_holding(function, elf_addr);
    return (struct code_place){instruction ? function : NULL, instruction};
}

static uint64_t to_addr(const struct sampled_code *code, uint32_t file_offset)
{
    uint64_t elf_addr;
    bool is_known =
        file_offset != BRANCH_ELSEWHERE && image_to_addr(code->image, file_offset, &elf_addr);
    return is_known ? elf_addr : 0;
}

static struct code_place find_start(struct sampled_code *code, uint32_t file_offset)
{
    struct code_place place = sampled_code_find(code, file_offset);
    bool is_start = place.instruction && place.instruction->elf_addr == to_addr(code, file_offset);
    return is_start ? place : (struct code_place){0};
}

static bool can_go_to(const struct sampled_instruction *source, uint64_t target_addr)
{
    return source->flow != FLOW_NEXT && source->flow != FLOW_TRAP &&
           (source->target_addr == 0 || source->target_addr == target_addr);
}

static bool runs_straight(struct code_place first, struct code_place last)
{
    if (!first.function || first.function != last.function || first.instruction > last.instruction)
        return false;
    for (const struct sampled_instruction *at = first.instruction; at < last.instruction; at++)
        if (at->flow != FLOW_NEXT && at->flow != FLOW_BRANCH)
            return false;
    return true;
}

struct checked_branch sampled_code_check(struct sampled_code *code, struct taken_branch branch)
{
    struct checked_branch checked = {find_start(code, branch.source), to_addr(code, branch.target),
                                     find_start(code, branch.target)};
    if (checked.source.instruction && !can_go_to(checked.source.instruction, checked.target_addr))
        checked.source = (struct code_place){0};
    struct code_place last = find_start(code, branch.next_source);
    if (runs_straight(checked.target, last))
        checked.last = last.instruction;
    return checked;
}
