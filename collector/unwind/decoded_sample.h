/* One sample of a batch, with everything that the agent copied for unwinding it.
 *
 * A code address here is an index into the batch's address table, whose entry holds a binary and an
 * offset. The agent does not send the runtime addresses of code in binaries. */
#pragma once
#include "collector/model/sample.h"
#include "shared/base/cursor.h"
#include "shared/wire/arch.h"
#include "shared/wire/wire.h"

#define NOT_CODE UINT32_MAX
#define SAMPLE_MAX_SLOTS (WIRE_MAX_COPY_BYTES / 4 + 1)

/* The value of a register or of a word on the stack. If the word points into code, `value` is the
 * offset in the binary. That offset equals the runtime address in the bits below the page size, and
 * the CFI of PLT stubs reads only those bits. */
struct word {
    uint64_t value;
    uint32_t address; /* An index into the address table, or NOT_CODE. */
    bool known;       /* False if the agent did not copy the word, or withheld it for privacy. */
};

#define WORD_UNKNOWN ((struct word){.address = NOT_CODE})
#define WORD_NUMBER(number) ((struct word){(number), NOT_CODE, true})

/* One call in an LBR call stack, or with WIRE_EVENT_TAKEN_BRANCHES one end of a taken branch. */
struct sample_branch {
    uint32_t from;  /* The address of the call instruction. */
    uint32_t check; /* A hash of the call's target and flags. 0 unless LBR stitching is on. */
};

/* An item of a runtime's own stack. */
struct runtime_item {
    uint64_t stack_addr; /* UINT64_MAX if an item of WIRE_ITEM_ENTER has none. */
    uint32_t address;    /* NOT_CODE if the item has none. */
    enum wire_item_kind kind;
    const uint8_t *stretch; /* For WIRE_ITEM_LEAVE, where the rest of it starts in the column. */
};

struct decoded_sample {
    struct sample model;     /* model.stack is not set until the resolver has unwound the sample. */
    uint32_t flags;          /* Bits of enum wire_sample_flag. */
    const struct arch *arch; /* NULL if farstack cannot unwind this architecture. */

    uint32_t ip;      /* Where the event happened, in the kernel or in user code. */
    uint32_t user_pc; /* The program counter in the saved user registers, or NOT_CODE. */
    /* The callchains that the kernel walked, leaf first. */
    uint32_t kernel_depth, user_depth;
    uint32_t kernel_chain[WIRE_MAX_CHAIN], user_chain[WIRE_MAX_CHAIN];

    struct word registers[ARCH_REGISTER_COUNT]; /* By DWARF number. */

    /* The stack copy starts at the runtime address sp, and is copy_bytes long. */
    uint64_t sp;
    uint32_t copy_bytes, word_bytes;
    /* All bytes of the stack copy, or NULL if the agent sent only some words. */
    const uint8_t *raw;
    /* The stack words that the agent sent. A slot is the position of a word in the stack copy. The
     * two index arrays form a sparse set, which needs no clearing between samples: slot s is
     * present if i = index_of_slot[s] is less than word_count and slot_of_index[i] is s. */
    uint32_t word_count;
    uint16_t index_of_slot[SAMPLE_MAX_SLOTS], slot_of_index[SAMPLE_MAX_SLOTS];
    struct word words[SAMPLE_MAX_SLOTS];

    uint32_t branch_count;
    int32_t branch_hw_index; /* The LBR slot of the newest call, or -1 if it is unknown. */
    struct sample_branch branches[WIRE_MAX_BRANCHES];

    uint32_t runtime_depth;
    bool is_runtime_cut; /* The runtime's stack lacks its outer frames. */
    struct runtime_item runtime_stack[WIRE_MAX_CHAIN]; /* Leaf first. */
};

/* Returns whether a whole word at this address lies within the stack copy. */
static inline bool sample_copy_holds(const struct decoded_sample *sample, uint64_t runtime_addr)
{
    uint64_t offset = runtime_addr - sample->sp;
    return offset < sample->copy_bytes && sample->copy_bytes - offset >= sample->word_bytes;
}

/* Returns the stack word at this address. The word is unknown if the agent did not send it. */
static inline struct word sample_read(const struct decoded_sample *sample, uint64_t runtime_addr)
{
    if (!sample_copy_holds(sample, runtime_addr))
        return WORD_UNKNOWN;
    uint32_t offset = (uint32_t)(runtime_addr - sample->sp);
    uint32_t slot = offset >> (sample->word_bytes == 8 ? 3 : 2);
    uint32_t index = sample->index_of_slot[slot];
    if ((runtime_addr & (sample->word_bytes - 1)) == 0 && index < sample->word_count &&
        sample->slot_of_index[index] == slot)
        return sample->words[index];
    if (!sample->raw)
        return WORD_UNKNOWN;
    struct cursor bytes = cursor_over(sample->raw + offset, sample->word_bytes);
    return WORD_NUMBER(cursor_uint(&bytes, sample->word_bytes));
}
