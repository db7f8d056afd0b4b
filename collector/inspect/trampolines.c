#include "collector/inspect/trampolines.h"

#include <dwarf.h>

/* mov $SYS_rt_sigreturn,%rax; syscall */
static const char signal_return[] = "\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05";
/* glibc's __start_context: mov %rbx,%rsp; mov (%rsp),%rdi; test %rdi,%rdi */
static const char context_start[] = "\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff";
/* musl's __clone, in the child: xor %ebp,%ebp; pop %rdi; call *%r9 */
static const char thread_start[] = "\x31\xed\x5f\x41\xff\xd1";
static const char endbr64[] = "\xf3\x0f\x1e\xfa";

#define IS_AT(file, elf_addr, code) is_at(file, elf_addr, code, sizeof(code) - 1)

static bool is_at(const struct elf_file *file, uint64_t elf_addr, const char *code, size_t size)
{
    struct cursor bytes = elf_file_read(file, elf_addr);
    return file->arch == &arch_x86_64 && bytes.left >= size && memcmp(bytes.at, code, size) == 0;
}

static bool starts_context(const struct elf_file *file, uint64_t elf_addr)
{
    return IS_AT(file, elf_addr + (IS_AT(file, elf_addr, endbr64) ? strlen(endbr64) : 0),
                 context_start);
}

bool trampolines_start_at(const struct elf_file *file, uint64_t elf_addr)
{
    return IS_AT(file, elf_addr, signal_return) || starts_context(file, elf_addr);
}

static struct rule_value in_signal_context(struct unwind_rule *rule, unsigned slot)
{
    enum {
        MCONTEXT_OFFSET = 40 /* In the ucontext_t at sp. */
    };
    rule->operations[rule->operation_count].atom = DW_OP_breg0 + arch_x86_64.sp;
    rule->operations[rule->operation_count].operand = MCONTEXT_OFFSET + 8 * slot;
    return (struct rule_value){.how = RULE_AT_EXPRESSION,
                               .first_operation = rule->operation_count++,
                               .operation_count = 1};
}

static void set_signal_rule(struct unwind_rule *rule)
{
    /* The kernel's struct sigcontext: r8 to r15, di, si, bp, bx, dx, ax, cx, sp, and then ip. */
    static const uint8_t numbers[] = {8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7};
    rule->is_signal_frame = true;
    for (unsigned slot = 0; slot < COUNT_OF(numbers); slot++) {
        rule->registers[slot].number = numbers[slot];
        rule->registers[slot].value = in_signal_context(rule, slot);
    }
    rule->register_count = COUNT_OF(numbers);
    rule->return_address = in_signal_context(rule, COUNT_OF(numbers));
}

bool trampolines_rule(const struct elf_file *file, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule)
{
    if (IS_AT(file, elf_addr, signal_return))
        set_signal_rule(rule);
    else if (!starts_context(file, elf_addr) &&
             !(is_return && IS_AT(file, elf_addr - strlen(thread_start), thread_start)))
        return false;
    rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = file->arch->sp};
    return true;
}
