#include "shared/wire/arch.h"

#include <elf.h>

#include "shared/base/memory.h"

#define NONE ARCH_NO_REGISTER

/* These tables map perf's register numbers to DWARF's. perf's order on x86 is ax, bx, cx, dx, si,
 * di, bp, sp, ip, the flags, six segment registers, and r8 to r15. */
static const uint8_t x86_64_registers[] = {
    0,    3,    2,    1,    4, 5, 6,  7,  ARCH_PC, NONE, NONE, NONE,
    NONE, NONE, NONE, NONE, 8, 9, 10, 11, 12,      13,   14,   15,
};
static const uint8_t i386_registers[] = {0, 3, 1, 2, 6, 7, 5, 4, ARCH_PC};
static const uint8_t arm64_registers[] = {
    0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,      16,
    17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, ARCH_PC,
};

const struct arch arch_i386 = {.name = "i686",
                               .elf_machine = EM_386,
                               .word_bytes = 4,
                               .sp = 4,
                               .fp = 5,
                               .lr = NONE,
                               .pc = 8,
                               .perf_dwarf_regs = 0x1ff,
                               .perf_register_count = COUNT_OF(i386_registers),
                               .perf_registers = i386_registers,
                               .compat = &arch_i386};

const struct arch arch_x86_64 = {.name = "x86_64",
                                 .elf_machine = EM_X86_64,
                                 .word_bytes = 8,
                                 .sp = 7,
                                 .fp = 6,
                                 .lr = NONE,
                                 .pc = 16,
                                 .perf_dwarf_regs = 0xff01ff,
                                 .perf_register_count = COUNT_OF(x86_64_registers),
                                 .perf_registers = x86_64_registers,
                                 .compat = &arch_i386};

/* perf_dwarf_regs omits SVE's VG register (bit 46), which the kernel refuses for software
 * events. */
const struct arch arch_arm64 = {.name = "aarch64",
                                .elf_machine = EM_AARCH64,
                                .word_bytes = 8,
                                .sp = 31,
                                .fp = 29,
                                .lr = 30,
                                .pc = NONE,
                                .signs_code_addresses = true,
                                .perf_dwarf_regs = 0x1ffffffff,
                                .perf_fp_regs = UINT64_C(1) << 30,
                                .perf_register_count = COUNT_OF(arm64_registers),
                                .perf_registers = arm64_registers};

const struct arch *arch_by_name(const char *name)
{
    if (strcmp(name, "x86_64") == 0 || strcmp(name, "amd64") == 0)
        return &arch_x86_64;
    if (strcmp(name, "aarch64") == 0 || strcmp(name, "arm64") == 0)
        return &arch_arm64;
    if (strlen(name) == 4 && name[0] == 'i' && strcmp(name + 2, "86") == 0)
        return &arch_i386;
    return NULL;
}

const struct arch *arch_by_elf_machine(unsigned machine)
{
    static const struct arch *const all[] = {&arch_x86_64, &arch_i386, &arch_arm64};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (all[i]->elf_machine == machine)
            return all[i];
    return NULL;
}

const struct arch *arch_of_process(const struct arch *host, bool is_32_bit)
{
    return host && is_32_bit ? host->compat : host;
}
