/* Reduces a machine instruction to what it does to the general registers, to the words of the stack
 * and to the flow of control. The analyses of frames see instructions only in this form, which is
 * the same for every architecture. Registers have their DWARF numbers. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

enum flow {
    FLOW_NEXT,
    FLOW_BRANCH, /* Goes to the target or to the next instruction. */
    FLOW_JUMP,
    FLOW_INDIRECT_JUMP, /* A jump through a table, or a tail call through a pointer. */
    FLOW_CALL,          /* The target is 0 if the call is indirect. */
    FLOW_RETURN,        /* A return, or a tail call through the GOT. */
    FLOW_TRAP,
};

enum move_kind {
    MOVE_ADD,   /* reg = base + offset */
    MOVE_LOAD,  /* reg = the word at base + offset */
    MOVE_STORE, /* the word at base + offset = reg, which may be ARCH_NO_REGISTER */
};

struct move {
    int32_t offset;
    uint8_t kind, reg, base;
};

struct effects {
    uint64_t target_addr;
    struct move moves[3]; /* They happen in this order. Those of a call or return are left out. */
    uint32_t overwritten; /* A bit for each register that then gets some other value. */
    uint8_t move_count, length;
    uint8_t flow; /* An enum flow. */
    bool is_padding;
};

/* Bytes that are not a valid instruction give FLOW_TRAP. */
struct effects x86_effects(const struct elf_file *file, uint64_t elf_addr);
struct effects arm64_effects(const struct elf_file *file, uint64_t elf_addr);

static inline struct effects effects_at(const struct elf_file *file, uint64_t elf_addr)
{
    return file->arch == &arch_arm64 ? arm64_effects(file, elf_addr) : x86_effects(file, elf_addr);
}

static inline void effects_add(struct effects *effects, enum move_kind kind, unsigned reg,
                               unsigned base, int64_t offset)
{
    effects->moves[effects->move_count++] =
        (struct move){(int32_t)offset, kind, (uint8_t)reg, (uint8_t)base};
}

static inline bool effects_write(const struct effects *effects, unsigned reg)
{
    for (unsigned i = 0; i < effects->move_count; i++)
        if (effects->moves[i].kind != MOVE_STORE && effects->moves[i].reg == reg)
            return true;
    return effects->overwritten >> reg & 1;
}
