/* The sampled functions of one binary, as instructions and basic blocks. The writers of compilers'
 * profiles look addresses up here, and keep their counts in the instructions. */
#pragma once
#include "collector/inspector/child/image.h"
#include "collector/inspector/code/effects.h"
#include "collector/model/branch.h"
#include "shared/base/map.h"

struct sampled_instruction {
    uint64_t elf_addr;
    uint64_t target_addr; /* Of a direct jump or call, and otherwise 0. */
    uint64_t count;
    uint8_t length;
    uint8_t flow; /* An enum flow. */
    bool starts_block;
};

struct sampled_function {
    const struct symbol *symbol;
    ARRAY(struct sampled_instruction) instructions;
};

/* An instruction and its function. Both are NULL for an address at which no instruction of a known
 * function starts. */
struct code_place {
    struct sampled_function *function;
    struct sampled_instruction *instruction;
};

/* A taken branch whose parts have been checked against the code. Those that contradict it, as an
 * interrupt's do, are left empty. */
struct checked_branch {
    struct code_place source;
    uint64_t target_addr; /* It may be in a PLT stub, which has no place. It is 0 if unknown. */
    struct code_place target;
    /* The instructions from the target up to and including this one then ran. It may be NULL. */
    struct sampled_instruction *last;
};

/* To initialise the struct, zero it and set the image. */
struct sampled_code {
    struct image *image;
    ARRAY(struct sampled_function *) functions; /* Those that have been looked up. */
    struct map by_symbol;
};

void sampled_code_deinit(struct sampled_code *code);

/* Finds the instruction that holds a file offset. Its function is decoded on first use. */
struct code_place sampled_code_find(struct sampled_code *code, uint64_t file_offset);
struct checked_branch sampled_code_check(struct sampled_code *code, struct taken_branch branch);

static inline bool code_place_is_entry(struct code_place place)
{
    return place.function && place.instruction == place.function->instructions.items;
}
