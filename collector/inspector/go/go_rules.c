/* Makes unwind rules from the frame sizes in Go's table. A few functions of Go's runtime switch to
 * another stack, where no rule can follow them. For those, the rules' hints say what the frame
 * pointer holds, so that collector/unwind/frame_records.c can go on along the kernel's walk. */
#include "collector/inspector/code/instructions.h"
#include "collector/inspector/go/go_functions.h"
#include "shared/base/text.h"

enum {
    FLAG_WRITES_SP = 2,
    MAX_PROLOGUE_BYTES = 64,
    MAX_BYTES_BEFORE_SWITCH = 256, /* This limits the decoding in a long function. */
};

static bool is_in_runtime(const struct go_function *function, const char *const *names)
{
    const char *name = text_after(function->name, "runtime.");
    for (; name && *names; names++)
        if (strcmp(name, *names) == 0)
            return true;
    return false;
}

static bool is_named(const struct go_function *function, const char *name)
{
    return strcmp(function->name, name) == 0;
}

/* Returns the index of the first function with this name, or the number of functions. */
static uint64_t find_by_name(const struct go_table *table, const char *name,
                             struct go_function *function)
{
    uint64_t index = 0;
    while (index < table->function_count &&
           !(go_table_read_function(table, index, function) && is_named(function, name)))
        index++;
    return index;
}

static void add_switch(struct go_table *table, struct stack_switch added)
{
    for (size_t i = 0; i < table->switch_count; i++) {
        if (table->switches[i].callee_addr == added.callee_addr) {
            table->switches[i].return_addr = 0;
            return;
        }
    }
    if (table->switch_count < GO_MAX_SWITCHES)
        table->switches[table->switch_count++] = added;
}

/* Returns the target of the 32-bit displacement that ends at this offset in the code. */
static uint64_t target_before(struct cursor code, uint64_t code_addr, size_t end)
{
    struct cursor displacement = cursor_from(code, end - sizeof(uint32_t));
    return code_addr + end + (uint64_t)(int32_t)cursor_u32(&displacement);
}

/* Returns the function whose address, or whose closure's address, the code loads last. Returns 0 if
 * it loads none. The instruction is `lea ADDRESS(%rip), REGISTER`. */
static uint64_t last_loaded_function(const struct go_table *table, struct cursor code,
                                     uint64_t code_addr)
{
    enum {
        LEA_BYTES = 7
    };
    for (size_t end = code.left; end >= LEA_BYTES; end--) {
        const uint8_t *lea = code.at + end - LEA_BYTES;
        if ((lea[0] & 0xfb) != 0x48 || lea[1] != 0x8d || (lea[2] & 0xc7) != 0x05)
            continue;
        uint64_t elf_addr = target_before(code, code_addr, end);
        struct cursor closure = elf_file_read(table->file, elf_addr);
        if (!elf_file_is_executable(table->file, elf_addr))
            elf_addr = cursor_u64(&closure);
        struct go_function function;
        if (go_table_find_function(table, elf_addr, &function) && function.start_addr == elf_addr)
            return elf_addr;
    }
    return 0;
}

/* Finds the x86-64 runtime's calls of systemstack, with the function that each passes, and
 * cgocall's call of asmcgocall. A frame-pointer walk skips the functions that make these calls. */
void go_rules_find_switches(struct go_table *table)
{
    enum {
        CALL = 0xe8,
        CALL_BYTES = 5
    };
    /* The runtime's assembly comes after its Go code. Since Go 1.21, systemstack starts by pushing
     * the frame pointer, so that the walk skips nothing. */
    struct go_function function, systemstack, asmcgocall;
    uint64_t count = find_by_name(table, "runtime.systemstack", &systemstack);
    if (table->file->arch != &arch_x86_64 || count == table->function_count ||
        go_table_value_at(table, &systemstack, systemstack.frame_sizes,
                          systemstack.start_addr + 1) != 0 ||
        find_by_name(table, "runtime.asmcgocall", &asmcgocall) == table->function_count)
        return;
    for (uint64_t i = 0, scanned_addr = 0; i < count; i++) {
        if (!go_table_read_function(table, i, &function) || function.start_addr < scanned_addr)
            continue;
        uint64_t start_addr = function.start_addr;
        struct cursor code = elf_file_read(table->file, start_addr);
        code.left = MIN(code.left, go_table_entry_addr(table, i + 1) - start_addr);
        scanned_addr = start_addr + code.left;
        for (size_t end = CALL_BYTES, last_end = 0; end <= code.left; end++) {
            if (code.at[end - CALL_BYTES] != CALL)
                continue;
            uint64_t callee_addr = target_before(code, start_addr, end);
            if (callee_addr == systemstack.start_addr) {
                callee_addr = last_loaded_function(
                    table, cursor_over(code.at + last_end, end - last_end), start_addr + last_end);
                last_end = end;
            } else if (callee_addr != asmcgocall.start_addr ||
                       !is_named(&function, "runtime.cgocall")) {
                continue;
            }
            add_switch(table, (struct stack_switch){callee_addr, start_addr, start_addr + end});
        }
    }
}

/* Returns whether the x86 code from the function's start up to the address leaves the stack pointer
 * as the table of frame sizes says. That table accounts for pushes, pops and calls. */
static bool precedes_switch(const struct go_table *table, const struct go_function *function,
                            uint64_t elf_addr)
{
    /* A new thread starts in the middle of clone, with its own stack. */
    if (table->file->arch != &arch_x86_64 || is_named(function, "runtime.clone") ||
        elf_addr - function->start_addr > MAX_BYTES_BEFORE_SWITCH)
        return false;
    struct x86_instruction instruction;
    for (uint64_t at = function->start_addr; x86_decode(table->file, at, &instruction);
         at = instruction.next_addr) {
        if (instruction.next_addr > elf_addr)
            return true;
        for (size_t i = 0; i < instruction.head.operand_count_visible; i++)
            if (x86_register_of(&instruction.operands[i]) == ZYDIS_REGISTER_RSP &&
                instruction.operands[i].actions & ZYDIS_OPERAND_ACTION_MASK_WRITE)
                return false;
    }
    return false;
}

/* Returns the size that a function's prologue has given its frame before an address, or INT32_MAX.
 */
static int32_t first_frame_bytes(const struct go_table *table, const struct go_function *function,
                                 uint64_t elf_addr)
{
    uint64_t end_addr = MIN(elf_addr, function->start_addr + MAX_PROLOGUE_BYTES);
    for (uint64_t at = function->start_addr; at < end_addr; at += ARM64_INSTRUCTION_BYTES) {
        int32_t frame_bytes = go_table_value_at(table, function, function->frame_sizes, at);
        if (frame_bytes > 0)
            return frame_bytes;
    }
    return INT32_MAX;
}

/* Returns whether a function that has no frame at the moment may have been called by morestack,
 * mcall or systemstack. They have no record either, so the next record is not the caller's. */
static bool may_follow_switch(const struct go_table *table, const struct go_function *function)
{
    return text_after(function->name, "runtime.") &&
           first_frame_bytes(table, function, UINT64_MAX) != INT32_MAX;
}

static struct record_hint hint_for(const struct go_table *table, const struct go_function *function,
                                   int32_t frame_bytes, bool has_switched)
{
    static const char *const schedulers[] = {"mcall", "morestack", NULL};
    /* These change the frame pointer, or start a thread that inherits it. */
    static const char *const jumpers[] = {"gogo", "jmpdefer", "clone", NULL};

    if (has_switched && is_in_runtime(function, schedulers))
        return (struct record_hint){.record = FRAME_RECORD_STALE};
    if (table->file->arch == &arch_i386 || is_in_runtime(function, jumpers) ||
        is_named(function, "gogo"))
        return (struct record_hint){.record = FRAME_RECORD_UNKNOWN};
    /* A frameless arm64 function may be called by crosscall2, which the walk skips as well. */
    if (frame_bytes == 0 && table->file->arch == &arch_arm64)
        return (struct record_hint){.record = FRAME_RECORD_UNKNOWN};
    struct record_hint hint = {.record = frame_bytes ? FRAME_RECORD_OWN : FRAME_RECORD_OF_CALLER};
    if (frame_bytes == 0 && !has_switched && may_follow_switch(table, function))
        hint.record = FRAME_RECORD_UNKNOWN;
    for (size_t i = 0; i < table->switch_count; i++) {
        const struct stack_switch *known = &table->switches[i];
        if (known->callee_addr == function->start_addr && known->return_addr) {
            hint.caller_start = (int32_t)(known->caller_addr - known->callee_addr);
            hint.caller_return = (int32_t)(known->return_addr - known->callee_addr);
        }
    }
    return hint;
}

bool go_table_rule(const struct go_table *table, uint64_t elf_addr, struct unwind_rule *rule,
                   uint64_t *function_addr)
{
    static const char *const outermost[] = {"goexit", "mstart", "rt0_go", NULL};
    /* These functions switch stacks. They are listed because Go 1.16 has no FLAG_WRITES_SP. */
    static const char *const stack_switchers[] = {
        "systemstack", "mcall", "morestack", "asmcgocall", "cgocallback", "nanotime1",
        "walltime1",   "gogo",  "clone",     "jmpdefer",   NULL};
    /* Go's signal handler fakes a call to these from the interrupted instruction. */
    static const char *const injected[] = {"asyncPreempt", "sigpanic", "sigpanic0", NULL};

    const struct arch *arch = table->file->arch;
    struct go_function function;
    if (!arch || !go_table_find_function(table, elf_addr, &function))
        return false;
    int32_t frame_bytes = go_table_value_at(table, &function, function.frame_sizes, elf_addr);
    if (frame_bytes < 0 || frame_bytes > INT32_MAX - arch->word_bytes)
        return false;
    *function_addr = function.start_addr;
    rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = arch->sp, .offset = frame_bytes};
    if (is_in_runtime(&function, outermost))
        return true;

    /* On arm64, crosscall2 lays out its frame in its own way, and sets no frame pointer. */
    if (arch->lr != ARCH_NO_REGISTER && frame_bytes > 0 && is_named(&function, "crosscall2")) {
        rule->cfa = (struct rule_value){.how = RULE_UNDEFINED};
        rule->return_address = (struct rule_value){.how = RULE_REGISTER, .base = arch->lr};
        return true;
    }
    bool has_switched =
        ((function.flags & FLAG_WRITES_SP) || is_in_runtime(&function, stack_switchers)) &&
        !precedes_switch(table, &function, elf_addr);
    rule->hint = hint_for(table, &function, frame_bytes, has_switched);
    if (arch->lr == ARCH_NO_REGISTER) {
        rule->cfa.offset += arch->word_bytes;
        rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = -arch->word_bytes};
        rule->is_signal_frame = is_in_runtime(&function, injected);
    } else if (frame_bytes == 0) {
        rule->return_address = (struct rule_value){.how = RULE_REGISTER, .base = arch->lr};
    } else {
        /* The link register is at the bottom of the frame as the prologue made it. Assembly may
         * lower the stack pointer further. */
        int32_t offset = -MIN(frame_bytes, first_frame_bytes(table, &function, elf_addr));
        rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = offset};
    }
    if (has_switched)
        rule->cfa = (struct rule_value){.how = RULE_UNDEFINED};
    return true;
}
