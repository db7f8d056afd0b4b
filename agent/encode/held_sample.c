#include "agent/encode/held_sample.h"

/* The chain and the registers follow it, and then the stack: as it is if raw, else as pairs of
 * an offset and a word. */
struct held_header {
    uint64_t ip, register_abi;
    uint32_t chain_bytes, register_bytes, stack_bytes, word_bytes;
};

void sample_holder_deinit(struct sample_holder *holder)
{
    ARRAY_FREE(holder->words);
    buffer_deinit(&holder->stack);
}

static void append(struct buffer *held, struct cursor bytes)
{
    if (bytes.left > 0)
        buffer_append(held, bytes.at, bytes.left);
}

/* The DWARF number of the register for the lowest bit of the mask. */
static unsigned register_number(const struct arch *arch, uint64_t mask)
{
    unsigned perf_number = (unsigned)__builtin_ctzll(mask);
    return perf_number < arch->perf_register_count ? arch->perf_registers[perf_number] : UINT32_MAX;
}

static uint64_t as_word(const struct arch *arch, uint64_t value)
{
    return arch->word_bytes == 4 ? (uint32_t)value : value;
}

/* 0 if it is unknown. */
static uint64_t find_sp(const struct arch *arch, uint64_t mask, struct cursor values)
{
    for (; mask && values.left > 0; mask &= mask - 1) {
        uint64_t value = cursor_u64(&values);
        if (register_number(arch, mask) == arch->sp && value != RECORD_UNKNOWN_REGISTER)
            return as_word(arch, value);
    }
    return 0;
}

/* In code without frame pointers the kernel walks into data, where this ends the chain. */
static struct cursor cut_chain(struct cursor chain, const struct mappings *mappings,
                               const struct arch *arch)
{
    uint64_t code_mask = mappings_code_mask(mappings, arch);
    struct cursor rest = chain;
    while (rest.left > 0 && cursor_u64(&rest) != (uint64_t)PERF_CONTEXT_USER)
        continue;
    cursor_u64(&rest); /* The leaf is code wherever it is. */
    while (!rest.failed && rest.left > 0)
        if (!mappings_find(mappings, cursor_u64(&rest) & code_mask))
            return cursor_over(chain.at, chain.left - rest.left - sizeof(uint64_t));
    return chain;
}

static void pack_registers(const struct scrubber *scrubber, const struct arch *arch, uint64_t mask,
                           struct cursor values, struct buffer *held)
{
    for (; mask && values.left > 0; mask &= mask - 1) {
        uint64_t value = cursor_u64(&values), word = as_word(arch, value);
        if (register_number(arch, mask) != ARCH_PC && word >= SCRUB_SMALL_LIMIT &&
            !scrubber_keep(scrubber, word, &(struct scrub_word){0}))
            value = RECORD_UNKNOWN_REGISTER;
        buffer_append(held, &value, sizeof value);
    }
}

static void pack_stack(struct sample_holder *holder, const struct scrubber *scrubber,
                       struct cursor stack, struct buffer *held)
{
    size_t word_bytes = scrubber->word_bytes, lead_bytes = -scrubber->sp & (word_bytes - 1);
    ARRAY_RESERVE(holder->words, stack.left / word_bytes + 1);
    holder->words.count =
        scrubber_scan(scrubber, cursor_from(stack, lead_bytes), holder->words.items);
    ARRAY_EACH (word, holder->words) {
        uint16_t offset = (uint16_t)(lead_bytes + word->position * word_bytes);
        buffer_append(held, &offset, sizeof offset);
        buffer_append(held, stack.at + offset, word_bytes);
    }
}

void held_sample_pack(struct sample_holder *holder, const struct record_sample *sample,
                      const struct mappings *mappings, struct buffer *held)
{
    const struct arch *arch =
        arch_of_process(holder->host_arch, sample->register_abi == PERF_SAMPLE_REGS_ABI_32);
    struct cursor chain = cut_chain(sample->chain, mappings, arch);
    bool scrubs = arch && !holder->keeps_raw_stacks;
    struct held_header header = {sample->ip,
                                 sample->register_abi,
                                 (uint32_t)chain.left,
                                 (uint32_t)sample->registers.left,
                                 arch ? (uint32_t)sample->stack.left : 0,
                                 scrubs ? arch->word_bytes : 0};
    struct cursor stack = cursor_over(sample->stack.at, header.stack_bytes);
    held->size = 0;
    buffer_append(held, &header, sizeof header);
    append(held, chain);
    if (!scrubs) {
        append(held, sample->registers);
        append(held, stack);
        return;
    }
    struct scrubber scrubber;
    scrubber_init(&scrubber, arch, mappings,
                  find_sp(arch, holder->register_mask, sample->registers), stack);
    pack_registers(&scrubber, arch, holder->register_mask, sample->registers, held);
    pack_stack(holder, &scrubber, stack, held);
}

struct record_sample held_sample_unpack(struct sample_holder *holder, const struct buffer *held)
{
    if (held->size == 0)
        return (struct record_sample){0};
    struct cursor c = cursor_over(held->data, held->size);
    struct held_header header;
    cursor_read(&c, &header, sizeof header);
    struct record_sample sample = {.ip = header.ip, .register_abi = header.register_abi};
    sample.chain = cursor_split(&c, header.chain_bytes);
    sample.registers = cursor_split(&c, header.register_bytes);
    sample.stack = c;
    if (header.word_bytes > 0) {
        uint8_t *stack =
            memset(buffer_reserve(&holder->stack, header.stack_bytes + 1), 0, header.stack_bytes);
        while (c.left > 0) {
            uint16_t offset = cursor_u16(&c);
            cursor_read(&c, stack + offset, header.word_bytes);
        }
        sample.stack = cursor_over(stack, header.stack_bytes);
    }
    return sample;
}
