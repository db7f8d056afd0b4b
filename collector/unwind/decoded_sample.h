/* One sample as the unwinder and the callchain merger see it, decoded from a batch.
 *
 * Code addresses are indexes into the batch's address table; runtime addresses never arrive. */
#pragma once
#include "collector/model/sample.h"
#include "shared/base/cursor.h"
#include "shared/wire/arch.h"
#include "shared/wire/wire.h"

#define NOT_CODE UINT32_MAX

enum {
    SAMPLE_MAX_SLOTS = WIRE_MAX_COPY_BYTES / 4 + 1
};

/* A register or a stack word. The value of a code word is its offset in the binary, which agrees
 * with the runtime address in the bits below the page size: all that PLT expressions read. */
struct word {
    uint64_t value;
    uint32_t address; /* NOT_CODE unless it points into code. */
    bool known;
};

#define WORD_UNKNOWN ((struct word){.address = NOT_CODE})
#define WORD_NUMBER(number) ((struct word){(number), NOT_CODE, true})

struct sample_branch {
    uint32_t from, check;
};

struct decoded_sample {
    uint32_t thread, event, second, flags;
    uint64_t weight;
    const struct arch *arch; /* NULL if farstack cannot unwind it. */

    uint32_t ip, user_pc;
    uint32_t kernel_depth, user_depth;
    uint32_t kernel_chain[WIRE_MAX_CHAIN], user_chain[WIRE_MAX_CHAIN];

    struct word registers[ARCH_REGISTER_COUNT];

    uint64_t sp;
    uint32_t copy_bytes, word_bytes;
    const uint8_t *raw; /* NULL when scrubbed. */
    /* A sparse set: slot s is present if index_of_slot[s] names a word whose slot is s, so that
     * nothing needs clearing between samples. */
    uint32_t word_count;
    uint16_t index_of_slot[SAMPLE_MAX_SLOTS], slot_of_index[SAMPLE_MAX_SLOTS];
    struct word words[SAMPLE_MAX_SLOTS];

    uint32_t branch_count;
    int32_t branch_hw_index; /* -1 if unknown. */
    struct sample_branch branches[WIRE_MAX_BRANCHES];
};

static inline bool sample_copy_holds(const struct decoded_sample *sample, uint64_t runtime_addr)
{
    uint64_t offset = runtime_addr - sample->sp;
    return offset < sample->copy_bytes && sample->copy_bytes - offset >= sample->word_bytes;
}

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
