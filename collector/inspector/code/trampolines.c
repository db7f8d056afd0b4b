#include "collector/inspector/code/trampolines.h"

#include <dwarf.h>

#include "collector/inspector/code/effects.h"

/* Describes the code that a signal handler returns to, and where the kernel has saved the registers
 * of the interrupted code. */
struct signal_return {
    const struct arch *arch;
    const char *code;
    size_t code_bytes;
    unsigned context_offset; /* The distance from sp to the first register in struct sigcontext. */
    const uint8_t *numbers;  /* The saved registers' DWARF numbers, in order, ending in ARCH_PC. */
};

static const uint8_t x86_64_context[] = {8, 9, 10, 11, 12, 13, 14, 15,     5,
                                         4, 6, 3,  1,  0,  2,  7,  ARCH_PC};
static const uint8_t i386_context[] = {
    7, 6, 5, 4, 3, 2, 1, 0, ARCH_NO_REGISTER, ARCH_NO_REGISTER, ARCH_PC};
static const uint8_t arm64_context[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                        11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                        22, 23, 24, 25, 26, 27, 28, 29, 30, 31, ARCH_PC};

#define CODE(text) text, sizeof(text) - 1

static const struct signal_return signal_returns[] = {
    /* mov $SYS_rt_sigreturn,%rax; syscall */
    {&arch_x86_64, CODE("\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05"), 40, x86_64_context},
    /* pop %eax; mov $SYS_sigreturn,%eax; int $0x80 */
    {&arch_i386, CODE("\x58\xb8\x77\x00\x00\x00\xcd\x80"), 20, i386_context},
    /* mov $SYS_rt_sigreturn,%eax; int $0x80 */
    {&arch_i386, CODE("\xb8\xad\x00\x00\x00\xcd\x80"), 176, i386_context},
    /* mov x8, #SYS_rt_sigreturn; svc #0 */
    {&arch_arm64, CODE("\x68\x11\x80\xd2\x01\x00\x00\xd4"), 312, arm64_context},
};

/* glibc's __start_context begins with: mov %rbx,%rsp; mov (%rsp),%rdi; test %rdi,%rdi */
static const char context_start[] = "\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff";
/* In the new thread, musl's __clone runs: xor %ebp,%ebp; pop %rdi; call *%r9 */
static const char thread_start[] = "\x31\xed\x5f\x41\xff\xd1";
static const char endbr64[] = "\xf3\x0f\x1e\xfa";

#define IS_AT(file, elf_addr, code) is_at(file, elf_addr, &arch_x86_64, CODE(code))

static bool is_at(const struct elf_file *file, uint64_t elf_addr, const struct arch *arch,
                  const char *code, size_t size)
{
    if (file->arch != arch)
        return false;
    struct cursor bytes = elf_file_read(file, elf_addr);
    return bytes.left >= size && memcmp(bytes.at, code, size) == 0;
}

static const struct signal_return *signal_return_at(const struct elf_file *file, uint64_t elf_addr)
{
    for (size_t i = 0; i < COUNT_OF(signal_returns); i++) {
        const struct signal_return *known = &signal_returns[i];
        if (is_at(file, elf_addr, known->arch, known->code, known->code_bytes))
            return known;
    }
    return NULL;
}

/* Finds the trampoline for a thread that is at the system call that ends it, or in that call. The
 * address after the call counts only if it is padding, because a function may start there. */
static const struct signal_return *signal_return_before(const struct elf_file *file,
                                                        uint64_t elf_addr)
{
    size_t call_bytes = file->arch == &arch_arm64 ? 4 : 2;
    for (size_t i = 0; i < COUNT_OF(signal_returns); i++) {
        const struct signal_return *known = &signal_returns[i];
        uint64_t start_addr = elf_addr - known->code_bytes;
        if (known->arch != file->arch || known->arch == &arch_i386) /* One of those moves sp. */
            continue;
        if (is_at(file, start_addr + call_bytes, known->arch, known->code, known->code_bytes) ||
            (is_at(file, start_addr, known->arch, known->code, known->code_bytes) &&
             effects_at(file, elf_addr).is_padding))
            return known;
    }
    return NULL;
}

static bool starts_context(const struct elf_file *file, uint64_t elf_addr)
{
    return IS_AT(file, elf_addr + (IS_AT(file, elf_addr, endbr64) ? strlen(endbr64) : 0),
                 context_start);
}

bool trampolines_start_at(const struct elf_file *file, uint64_t elf_addr)
{
    return signal_return_at(file, elf_addr) || starts_context(file, elf_addr);
}

static void set_signal_rule(struct unwind_rule *rule, const struct signal_return *known)
{
    rule->is_signal_frame = true;
    for (unsigned slot = 0;; slot++) {
        if (known->numbers[slot] == ARCH_NO_REGISTER)
            continue;
        struct rule_value value = {.how = RULE_AT_EXPRESSION, .operation_count = 1};
        value.first_operation = rule->operation_count;
        struct rule_operation *operation = &rule->operations[rule->operation_count++];
        operation->atom = DW_OP_breg0 + known->arch->sp;
        operation->operand = known->context_offset + known->arch->word_bytes * slot;
        if (known->numbers[slot] == ARCH_PC) {
            rule->return_address = value;
            return;
        }
        rule->registers[rule->register_count].number = known->numbers[slot];
        rule->registers[rule->register_count++].value = value;
    }
}

bool trampolines_rule(const struct elf_file *file, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule)
{
    const struct signal_return *signal_return = signal_return_at(file, elf_addr);
    if (!signal_return && !is_return)
        signal_return = signal_return_before(file, elf_addr);
    if (signal_return)
        set_signal_rule(rule, signal_return);
    else if (!starts_context(file, elf_addr) &&
             !(is_return && IS_AT(file, elf_addr - strlen(thread_start), thread_start)))
        return false;
    rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = file->arch->sp};
    return true;
}
