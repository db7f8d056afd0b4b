/* What farstack knows about each processor architecture. It is data that travels with a sample:
 * nothing here depends on the machine that the code was built for. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Registers are numbered as in DWARF. The program counter is kept apart, as ARCH_PC. */
enum {
    ARCH_REGISTER_COUNT = 32,
    ARCH_PC = 64,
    ARCH_NO_REGISTER = 255,
};

struct arch {
    const char *name; /* As uname spells it. */
    uint16_t elf_machine;
    uint8_t word_bytes;
    uint8_t sp, fp;
    uint8_t lr;                /* The link register, or ARCH_NO_REGISTER. */
    uint8_t pc;                /* The number by which CFI reads the program counter, if any. */
    bool signs_code_addresses; /* With pointer authentication, in their unused upper bits. */
    uint64_t perf_dwarf_regs;  /* The sample_regs_user that DWARF unwinding needs. */
    uint64_t perf_fp_regs;     /* The same for frame-pointer chains. */
    uint8_t perf_register_count;
    const uint8_t *perf_registers; /* perf's register numbers to ours. */
    const struct arch *compat;     /* What 32-bit processes run on this kernel. */
};

extern const struct arch arch_x86_64, arch_i386, arch_arm64;

/* NULL for an architecture whose stacks farstack cannot unwind. */
const struct arch *arch_by_name(const char *name);
const struct arch *arch_by_elf_machine(unsigned machine);
/* The architecture of a process on a host. Accepts and may return NULL. */
const struct arch *arch_of_process(const struct arch *host, bool is_32_bit);
