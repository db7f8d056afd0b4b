/* Decides which words of a sample leave the host: addresses of code and addresses on the stack,
 * which are all that an unwinder needs. Holds no state between samples. */
#pragma once
#include "agent/process/mappings.h"
#include "shared/wire/arch.h"

enum {
    SCRUB_BLOCK_WORDS = 64,
    SCRUB_SMALL_LIMIT = 4096, /* Registers below it are kept: some CFI computes with counts. */
};

struct scrub_range {
    uint64_t start, size;
};

/* The cheap test that rejects most words. */
struct scrub_filter {
    uint64_t code_mask;
    struct scrub_range code[2]; /* They cover all mappings, and leave out the widest gap. */
    struct scrub_range stack;
};

struct scrubber {
    struct scrub_filter filter;
    const struct mappings *mappings;
    /* A stack may be executable, or lie where code was unmapped, which the kernel does not report.
     * Mappings that start from stack_start up to stack_limit are not code. */
    uint64_t stack_start, stack_limit;
    uint64_t sp;
    size_t word_bytes;
};

struct scrub_word {
    uint64_t value;                /* Without pointer-authentication bits if it is code. */
    const struct mapping *mapping; /* NULL for a stack address. */
    uint32_t position;             /* In words from sp. */
};

/* sp is 0 if unknown. stack is the copy that starts there, and may be empty. */
void scrubber_init(struct scrubber *scrubber, const struct arch *arch,
                   const struct mappings *mappings, uint64_t sp, struct cursor stack);

/* False if the value is to be dropped. */
bool scrubber_keep(const struct scrubber *scrubber, uint64_t value, struct scrub_word *word);

/* Lists the kept words of a stack copy in words, which has room for all, and counts them. */
size_t scrubber_scan(const struct scrubber *scrubber, struct cursor stack,
                     struct scrub_word *words);

/* A bit for each of count words, SCRUB_BLOCK_WORDS at most, that passes the filter. The first
 * uses vector instructions where the CPU has them. */
uint64_t scrub_filter_block(const struct scrub_filter *filter, const uint8_t *words, size_t count,
                            size_t word_bytes);
uint64_t scrub_filter_block_plain(const struct scrub_filter *filter, const uint8_t *words,
                                  size_t count, size_t word_bytes);
