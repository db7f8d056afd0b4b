/* Describes each processor architecture as data. Every batch names its architecture, so one
 * collector unwinds samples from any of them, whatever machine it was built for. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Registers have their DWARF numbers. The program counter has the separate number ARCH_PC. */
enum {
    ARCH_REGISTER_COUNT = 32,
    ARCH_PC = 64,
    ARCH_NO_REGISTER = 255,
};

struct arch {
    const char *name; /* The name that uname prints. */
    uint16_t elf_machine;
    uint8_t word_bytes;
    uint8_t sp, fp;
    uint8_t lr; /* The link register, or ARCH_NO_REGISTER. */
    /* The number that CFI expressions use for the program counter, or ARCH_NO_REGISTER. */
    uint8_t pc;
    /* Pointer authentication may put a signature in the upper bits of a return address. */
    bool signs_code_addresses;
    uint64_t perf_dwarf_regs; /* The sample_regs_user that DWARF unwinding needs. */
    uint64_t perf_fp_regs;    /* The sample_regs_user that frame-pointer chains need. */
    uint8_t perf_register_count;
    const uint8_t *perf_registers; /* Maps perf's register numbers to DWARF's. */
    const struct arch *compat; /* The architecture of 32-bit processes on this kernel, or NULL. */
};

extern const struct arch arch_x86_64, arch_i386, arch_arm64;

/* These two return NULL for an architecture whose stacks farstack cannot unwind. */
const struct arch *arch_by_name(const char *name);
const struct arch *arch_by_elf_machine(unsigned machine);
/* Returns the architecture of a process on that host, or NULL if it is unknown. host may be
 * NULL. */
const struct arch *arch_of_process(const struct arch *host, bool is_32_bit);
