#include "agent/encode/scrub.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define BELOW_SP_BYTES 256       /* The red zone, and registers that an epilogue has popped. */
#define ABOVE_SP_BYTES (8 * MIB) /* The usual limit on a stack's size. */
#define PREFETCH_DISTANCE_BYTES (2 * KIB)

static struct scrub_range range_of(const struct mapping *first, const struct mapping *last)
{
    return (struct scrub_range){first->start, last->end - first->start};
}

static bool range_holds(struct scrub_range range, uint64_t value)
{
    return value - range.start < range.size;
}

static uint64_t read_word(const uint8_t *words, size_t position, size_t word_bytes)
{
    uint64_t value = 0;
    if (word_bytes == sizeof(uint64_t))
        memcpy(&value, words + position * sizeof(uint64_t), sizeof(uint64_t));
    else
        memcpy(&value, words + position * sizeof(uint32_t), sizeof(uint32_t));
    return value;
}

/* The kernel copies on past the top of a thread's stack, so a mapping within the copy may be real.
 * But code holds no runtime addresses of the stack, nor a file's those of other code. */
static bool holds_stack_data(const struct scrubber *scrubber, const struct mapping *mapping,
                             struct cursor stack)
{
    size_t word_bytes = scrubber->word_bytes;
    size_t end = MIN(mapping->end - scrubber->sp, stack.left) / word_bytes;
    for (size_t i = (mapping->start - scrubber->sp) / word_bytes; i < end; i++) {
        uint64_t value = read_word(stack.at, i, word_bytes);
        if (range_holds((struct scrub_range){scrubber->sp, stack.left}, value))
            return true;
        /* Instructions pass for low addresses by chance. */
        uint64_t code_addr = value & scrubber->filter.code_mask;
        if (mapping->binary && code_addr > UINT32_MAX &&
            range_holds(scrubber->filter.code[1], code_addr) &&
            mappings_find(scrubber->mappings, code_addr))
            return true;
    }
    return false;
}

static void find_stack_bounds(struct scrubber *scrubber, struct cursor stack)
{
    const struct mapping *code = mappings_from(scrubber->mappings, scrubber->sp);
    if (!code)
        return;
    const struct mapping *end = scrubber->mappings->list.items + scrubber->mappings->list.count;
    if (code->start <= scrubber->sp)
        scrubber->stack_start = code++->start;
    for (const struct mapping *m = code; m < end && m->start - scrubber->sp < stack.left; m++)
        if (holds_stack_data(scrubber, m, stack))
            code = m + 1;
    if (code < end)
        scrubber->stack_limit = code->start;
}

void scrubber_init(struct scrubber *scrubber, const struct arch *arch,
                   const struct mappings *mappings, uint64_t sp, struct cursor stack)
{
    *scrubber = (struct scrubber){.filter.code_mask = mappings_code_mask(mappings, arch),
                                  .mappings = mappings,
                                  .stack_start = sp,
                                  .stack_limit = UINT64_MAX,
                                  .sp = sp,
                                  .word_bytes = arch->word_bytes};
    if (sp >= BELOW_SP_BYTES)
        scrubber->filter.stack =
            (struct scrub_range){sp - BELOW_SP_BYTES, BELOW_SP_BYTES + ABOVE_SP_BYTES};
    if (!mappings)
        return;

    const struct mapping *first = mappings->list.items, *last = first + mappings->list.count - 1;
    const struct mapping *after_gap = first + mappings->widest_gap;
    scrubber->filter.code[1] = range_of(after_gap, last);
    if (after_gap != first)
        scrubber->filter.code[0] = range_of(first, after_gap - 1);
    find_stack_bounds(scrubber, stack);
}

inline bool scrubber_keep(const struct scrubber *scrubber, uint64_t value, struct scrub_word *word)
{
    /* Between sp and the limit there is no code, which spares most stack addresses the search. */
    bool is_own_stack = scrubber->sp <= value && value < scrubber->stack_limit &&
                        range_holds(scrubber->filter.stack, value);
    uint64_t code_addr = value & scrubber->filter.code_mask;
    const struct mapping *mapping =
        is_own_stack ? NULL : mappings_find(scrubber->mappings, code_addr);
    bool is_code = mapping && (mapping->start < scrubber->stack_start ||
                               mapping->start >= scrubber->stack_limit);
    word->value = is_code ? code_addr : value;
    word->mapping = is_code ? mapping : NULL;
    return is_code || range_holds(scrubber->filter.stack, value);
}

uint64_t scrub_filter_block_plain(const struct scrub_filter *filter, const uint8_t *words,
                                  size_t count, size_t word_bytes)
{
    uint64_t passed = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t value = read_word(words, i, word_bytes);
        uint64_t code_addr = value & filter->code_mask;
        uint64_t passes = (uint64_t)range_holds(filter->code[0], code_addr) |
                          (uint64_t)range_holds(filter->code[1], code_addr) |
                          (uint64_t)range_holds(filter->stack, value);
        passed |= passes << i;
    }
    return passed;
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))

/* AVX2 compares only signed numbers; flipping the top bit of both sides gives the unsigned order.
 */
AVX2 static __m256i range_holds_avx2(struct scrub_range range, __m256i values)
{
    const uint64_t top_bit = UINT64_C(1) << 63;
    __m256i distances =
        _mm256_sub_epi64(values, _mm256_set1_epi64x((int64_t)(range.start ^ top_bit)));
    return _mm256_cmpgt_epi64(_mm256_set1_epi64x((int64_t)(range.size ^ top_bit)), distances);
}

AVX2 static uint64_t filter_full_block_avx2(const struct scrub_filter *filter, const uint8_t *words)
{
    __m256i code_mask = _mm256_set1_epi64x((int64_t)filter->code_mask);
    uint64_t passed = 0;
    for (size_t i = 0; i < SCRUB_BLOCK_WORDS; i += 4) {
        __m256i values = _mm256_loadu_si256((const __m256i *)(words + i * sizeof(uint64_t)));
        __m256i code_addrs = _mm256_and_si256(values, code_mask);
        __m256i passes = range_holds_avx2(filter->code[0], code_addrs) |
                         range_holds_avx2(filter->code[1], code_addrs) |
                         range_holds_avx2(filter->stack, values);
        passed |= (uint64_t)_mm256_movemask_pd(_mm256_castsi256_pd(passes)) << i;
    }
    return passed;
}
#endif

uint64_t scrub_filter_block(const struct scrub_filter *filter, const uint8_t *words, size_t count,
                            size_t word_bytes)
{
#ifdef __x86_64__
    if (count == SCRUB_BLOCK_WORDS && word_bytes == sizeof(uint64_t) &&
        __builtin_cpu_supports("avx2"))
        return filter_full_block_avx2(filter, words);
#endif
    return scrub_filter_block_plain(filter, words, count, word_bytes);
}

/* Such words point into strings, as all of argv and environ do. But a signal can interrupt a leaf
 * whose sp is unaligned, and the signal frame then holds that sp just before the pc. */
static bool is_unaligned_pointer(const struct scrubber *scrubber, const struct scrub_word *word,
                                 const struct scrub_word *next)
{
    return !word->mapping && (word->value & (scrubber->word_bytes - 1)) != 0 &&
           !(next && next->mapping && next->position == word->position + 1);
}

static size_t drop_unaligned_pointers(const struct scrubber *scrubber, struct scrub_word *words,
                                      size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!is_unaligned_pointer(scrubber, &words[i], i + 1 < count ? &words[i + 1] : NULL))
            words[kept++] = words[i];
    return kept;
}

/* The copy is seldom in a cache, and the processor's own prefetching stops at each page. */
static void prefetch_block(struct cursor stack, size_t start)
{
    size_t end = MIN(start + SCRUB_BLOCK_WORDS * sizeof(uint64_t), stack.left);
    for (size_t offset = start; offset < end; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(stack.at + offset);
}

size_t scrubber_scan(const struct scrubber *scrubber, struct cursor stack, struct scrub_word *words)
{
    size_t word_bytes = scrubber->word_bytes, total = stack.left / word_bytes, kept = 0;
    for (size_t first = 0; first < total; first += SCRUB_BLOCK_WORDS) {
        prefetch_block(stack, first * word_bytes + PREFETCH_DISTANCE_BYTES);
        uint64_t passed = scrub_filter_block(&scrubber->filter, stack.at + first * word_bytes,
                                             MIN(total - first, SCRUB_BLOCK_WORDS), word_bytes);
        for (; passed; passed &= passed - 1) {
            size_t position = first + (size_t)__builtin_ctzll(passed);
            words[kept].position = (uint32_t)position;
            kept +=
                scrubber_keep(scrubber, read_word(stack.at, position, word_bytes), &words[kept]);
        }
    }
    return drop_unaligned_pointers(scrubber, words, kept);
}
