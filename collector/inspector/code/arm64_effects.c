/* The encodings are those of the Arm Architecture Reference Manual, "A64 Instruction Set Encoding".
 * Where a group of instructions is not decoded in full, the register that it may write counts as
 * overwritten. That can lose a rule, but cannot make a wrong one. */
#include "collector/inspector/code/effects.h"
#include "collector/inspector/code/instructions.h"

enum {
    SP = 31, /* In most operands, this number means the zero register instead. */
    LR = 30,
};

#define NOP 0xd503201fU

static uint32_t bits(uint32_t word, unsigned lowest, unsigned count)
{
    return word >> lowest & ((UINT32_C(1) << count) - 1);
}

static int64_t signed_bits(uint32_t word, unsigned lowest, unsigned count)
{
    return (int64_t)arm64_sign_extend(word >> lowest, count);
}

static void overwrite_unless_zero(struct effects *effects, unsigned reg)
{
    if (reg != SP)
        effects->overwritten |= UINT32_C(1) << reg;
}

static void set_target(struct effects *effects, enum flow flow, uint64_t addr, int64_t distance)
{
    effects->flow = flow;
    effects->target_addr = addr + (uint64_t)distance * ARM64_INSTRUCTION_BYTES;
}

static void decode_branch_or_system(struct effects *effects, uint32_t word, uint64_t addr)
{
    if ((word & 0x7c000000) == 0x14000000) /* b, bl */
        set_target(effects, word >> 31 ? FLOW_CALL : FLOW_JUMP, addr, signed_bits(word, 0, 26));
    else if ((word & 0xff000000) == 0x54000000 || (word & 0x7e000000) == 0x34000000) /* cbz */
        set_target(effects, FLOW_BRANCH, addr, signed_bits(word, 5, 19));
    else if ((word & 0x7e000000) == 0x36000000) /* tbz */
        set_target(effects, FLOW_BRANCH, addr, signed_bits(word, 5, 14));
    else if ((word & 0xfefff000) == 0xd63f0000) /* blr */
        effects->flow = FLOW_CALL;
    else if ((word & 0xfefff000) == 0xd61f0000) /* br */
        effects->flow = FLOW_INDIRECT_JUMP;
    else if ((word & 0xfffff000) == 0xd65f0000) /* ret, retaa */
        effects->flow = FLOW_RETURN;
    else if ((word & 0xffe00000) == 0xd5200000) /* mrs */
        overwrite_unless_zero(effects, bits(word, 0, 5));
    else if ((word & 0xffe00000) == 0xd4200000) /* brk */
        effects->flow = FLOW_TRAP;

    if (effects->flow == FLOW_CALL)
        overwrite_unless_zero(effects, LR);
    /* Assembly code may keep its return address in another register, and return through that. */
    if ((word & 0xfffffc1f) == 0xd65f0000 && bits(word, 5, 5) != LR)
        effects_add(effects, MOVE_ADD, LR, bits(word, 5, 5), 0);
}

static void add_transfer(struct effects *effects, bool is_load, bool is_word, unsigned reg,
                         unsigned base, int64_t offset)
{
    if (is_load && is_word && reg != SP)
        effects_add(effects, MOVE_LOAD, reg, base, offset);
    else if (is_load)
        overwrite_unless_zero(effects, reg);
    else if (is_word)
        effects_add(effects, MOVE_STORE, reg == SP ? ARCH_NO_REGISTER : reg, base, offset);
}

static void decode_pair(struct effects *effects, uint32_t word)
{
    bool is_vector = bits(word, 26, 1), is_load = bits(word, 22, 1);
    unsigned size = bits(word, 30, 2), mode = bits(word, 23, 2), base = bits(word, 5, 5);
    int64_t offset = signed_bits(word, 15, 7) * (4 << (is_vector ? size : size / 2));
    int64_t first_offset = mode == 1 ? 0 : offset; /* Mode 1 adds the offset afterwards. */
    /* If the base is also loaded, it must be loaded last. */
    unsigned last = bits(word, 0, 5) == base ? 0 : 1;
    for (unsigned i = 0; i < 2 && !is_vector; i++) {
        unsigned half = i == 1 ? last : 1 - last;
        add_transfer(effects, is_load, size == 2, bits(word, 10 * half, 5), base,
                     first_offset + 8 * (int64_t)half);
    }
    if (mode & 1)
        effects_add(effects, MOVE_ADD, base, base, offset);
}

/* Decodes ld1 to ld4 and st1 to st4 where they advance their base register. */
static void decode_structures(struct effects *effects, uint32_t word)
{
    static const uint8_t vector_counts[16] = {4, 0, 4, 0, 3, 0, 3, 1, 2, 0, 2};
    unsigned base = bits(word, 5, 5);
    if (bits(word, 24, 1) == 0 && bits(word, 16, 5) == 31)
        effects_add(effects, MOVE_ADD, base, base,
                    vector_counts[bits(word, 12, 4)] << (3 + bits(word, 30, 1)));
    else
        effects->overwritten |= UINT32_C(1) << base;
}

static void decode_load_or_store(struct effects *effects, uint32_t word)
{
    bool is_vector = bits(word, 26, 1), is_load = bits(word, 22, 2) != 0;
    bool is_word = bits(word, 30, 2) == 3 && bits(word, 23, 1) == 0;
    unsigned reg = bits(word, 0, 5), base = bits(word, 5, 5);
    if ((word & 0x38000000) == 0x28000000) {
        decode_pair(effects, word);
    } else if ((word & 0xbe800000) == 0x0c800000) {
        decode_structures(effects, word);
    } else if ((word & 0x3b200000) == 0x38000000) { /* An unscaled offset, perhaps written back. */
        int64_t offset = signed_bits(word, 12, 9);
        unsigned mode = bits(word, 10, 2);
        if (!is_vector)
            add_transfer(effects, is_load, is_word, reg, base, mode == 1 ? 0 : offset);
        if (mode & 1)
            effects_add(effects, MOVE_ADD, base, base, offset);
    } else if (!is_vector && (word & 0x3b000000) == 0x39000000) { /* A scaled offset. */
        add_transfer(effects, is_load, is_word, reg, base, 8 * (int64_t)bits(word, 10, 12));
    } else if (!is_vector && (word & 0x3be00c00) != 0x38200800) { /* Not str with an index. */
        overwrite_unless_zero(effects, reg);
    }
}

static void decode_arithmetic(struct effects *effects, uint32_t word)
{
    unsigned reg = bits(word, 0, 5);
    bool may_write_sp = (word & 0x3f800000) == 0x11000000 || /* add, sub with a constant */
                        (word & 0x3fe00000) == 0x0b200000 || /* add, sub, extending a register */
                        ((word & 0x1f800000) == 0x12000000 && bits(word, 29, 2) != 3); /* and */
    if ((word & 0xbf800000) == 0x91000000) {
        int64_t amount = (int64_t)bits(word, 10, 12) << (12 * bits(word, 22, 1));
        effects_add(effects, MOVE_ADD, reg, bits(word, 5, 5), bits(word, 30, 1) ? -amount : amount);
    } else if ((word & 0xffe0ffe0) == 0xaa0003e0 && reg != SP && bits(word, 16, 5) != SP) {
        effects_add(effects, MOVE_ADD, reg, bits(word, 16, 5), 0); /* mov */
    } else if (reg != SP || may_write_sp) {
        effects->overwritten |= UINT32_C(1) << reg;
    }
}

struct effects arm64_effects(const struct elf_file *file, uint64_t elf_addr)
{
    struct cursor code = elf_file_read(file, elf_addr);
    uint32_t word = cursor_u32(&code);
    struct effects effects = {.length = ARM64_INSTRUCTION_BYTES, .is_padding = word == NOP};
    if ((word & 0x1c000000) == 0x14000000)
        decode_branch_or_system(&effects, word, elf_addr);
    else if ((word & 0x0a000000) == 0x08000000)
        decode_load_or_store(&effects, word);
    else if ((word & 0x1c000000) == 0x10000000 || (word & 0x0e000000) == 0x0a000000)
        decode_arithmetic(&effects, word);
    else if ((word & 0x5f20fc00) == 0x1e200000 || (word & 0xbfe0ec00) == 0x0e002c00)
        overwrite_unless_zero(&effects, bits(word, 0, 5)); /* fmov, fcvt, umov, smov */
    else if ((word & 0xffa0f000) == 0x04205000)
        effects.overwritten = UINT32_C(1) << bits(word, 0, 5); /* addvl, addpl */
    else if (word >> 16 == 0)
        effects.flow = FLOW_TRAP;
    return effects;
}
