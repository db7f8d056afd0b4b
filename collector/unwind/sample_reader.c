#include "collector/unwind/sample_reader.h"

struct sample_reader sample_reader_over(const struct decoded_batch *batch)
{
    struct sample_reader reader = {.batch = batch};
    memcpy(reader.columns, batch->columns, sizeof reader.columns);
    reader.last_stack_ends = NEW_ARRAY(uint64_t, batch->threads.count);
    return reader;
}

void sample_reader_deinit(struct sample_reader *reader)
{
    free(reader->last_stack_ends);
}

static void read_head(struct sample_reader *reader, struct decoded_sample *sample)
{
    const struct decoded_batch *batch = reader->batch;
    struct cursor *c = &reader->columns[WIRE_COLUMN_HEADS];
    sample->model.thread = cursor_index(c, batch->threads.count);
    sample->model.event = cursor_index(c, batch->model.events.count);
    sample->model.second = cursor_index(c, (size_t)batch->model.seconds);
    sample->flags = (uint32_t)cursor_varint(c);
    uint64_t weight = cursor_varint(c);
    if (weight > 0)
        reader->last_weights[sample->model.event] = MIN(weight - 1, WIRE_MAX_WEIGHT);
    sample->model.weight = reader->last_weights[sample->model.event];
    sample->arch = arch_of_process(batch->arch, sample->flags & WIRE_SAMPLE_32_BIT);
    sample->word_bytes = sample->flags & WIRE_SAMPLE_32_BIT ? 4 : 8;
    if (sample->arch && sample->arch->word_bytes != sample->word_bytes)
        sample->arch = NULL;
}

static uint32_t read_chain(const struct decoded_batch *batch, struct cursor *c, uint32_t *chain)
{
    uint32_t depth = cursor_index(c, WIRE_MAX_CHAIN + 1);
    for (uint32_t i = 0; i < depth; i++)
        chain[i] = cursor_index(c, batch->addresses.count);
    return depth;
}

/* Reads a varint. Most words take one or two bytes, in an order that the CPU cannot predict, so
 * those two lengths are decoded without a branch. */
static inline uint64_t read_short_varint(struct cursor *c)
{
    if (c->left < 2 || (c->at[0] & c->at[1] & 0x80))
        return cursor_varint(c);
    uint64_t is_long = c->at[0] >> 7;
    uint64_t value = (c->at[0] & 0x7f) | (c->at[1] & -is_long) << 7;
    c->at += 1 + is_long;
    c->left -= 1 + is_long;
    return value;
}

/* Reads a register or a stack word. A stack address is encoded relative to `base`. */
static inline struct word read_word(const struct decoded_batch *batch, struct cursor *c,
                                    uint64_t base)
{
    uint64_t encoded = read_short_varint(c), payload = encoded >> 2;
    enum wire_word_kind kind = encoded & 3;
    if (kind == WIRE_WORD_LITERAL)
        return WORD_NUMBER(cursor_varint(c));
    /* Code and stack words alternate unpredictably. To avoid a branch, the value is computed for
     * each kind, and masks of all ones or all zeroes select the right one. */
    uint64_t is_code = -(uint64_t)(kind == WIRE_WORD_CODE);
    uint64_t is_stack = -(uint64_t)(kind == WIRE_WORD_STACK);
    uint64_t index = payload & is_code;
    if (index >= batch->addresses.count) {
        cursor_fail(c);
        return WORD_UNKNOWN;
    }
    uint64_t value = (batch->addresses.items[index].offset & is_code) |
                     ((base + zigzag_decode(payload)) & is_stack) |
                     (payload & ~(is_code | is_stack));
    return (struct word){value, (uint32_t)(index | ~is_code), true};
}

static void read_stack(struct sample_reader *reader, struct decoded_sample *sample)
{
    sample->sp = sample->copy_bytes = sample->word_count = 0;
    if (!(sample->flags & WIRE_SAMPLE_STACK) || reader->skips_stacks)
        return;
    /* The compiler can keep a local copy of the cursor in registers. */
    struct cursor c = reader->columns[WIRE_COLUMN_STACKS];
    uint64_t *last_end = &reader->last_stack_ends[sample->model.thread];
    *last_end += zigzag_decode(cursor_varint(&c));
    sample->copy_bytes = cursor_index(&c, WIRE_MAX_COPY_BYTES + 1);
    sample->sp = *last_end - sample->copy_bytes;
    uint32_t unaligned_bytes = -sample->sp & (sample->word_bytes - 1);
    uint32_t slots =
        (MAX(sample->copy_bytes, unaligned_bytes) - unaligned_bytes) / sample->word_bytes;
    sample->word_count = cursor_index(&c, slots + 1);
    uint64_t base = sample->sp + unaligned_bytes, word_bytes = sample->word_bytes;
    for (uint32_t i = 0, slot = 0, count = sample->word_count; i < count && !c.failed;
         i++, slot++) {
        slot += cursor_index(&c, slots - slot);
        sample->index_of_slot[slot] = (uint16_t)i;
        sample->slot_of_index[i] = (uint16_t)slot;
        sample->words[i] = read_word(reader->batch, &c, base + slot * word_bytes);
    }
    reader->columns[WIRE_COLUMN_STACKS] = c;
}

static void read_registers(struct sample_reader *reader, struct decoded_sample *sample)
{
    struct cursor *c = &reader->columns[WIRE_COLUMN_REGISTERS];
    sample->user_pc = NOT_CODE;
    if (sample->flags & WIRE_SAMPLE_USER_PC) {
        uint32_t address_plus_one = cursor_index(c, reader->batch->addresses.count + 1);
        sample->user_pc = address_plus_one ? address_plus_one - 1 : sample->ip;
    }
    uint32_t mask =
        sample->flags & WIRE_SAMPLE_REGISTERS ? cursor_index(c, (size_t)UINT32_MAX + 1) : 0;
    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        sample->registers[i] = WORD_UNKNOWN;
    mask &= (uint32_t)((UINT64_C(1) << ARCH_REGISTER_COUNT) - 1);
    for (; mask; mask &= mask - 1)
        sample->registers[__builtin_ctz(mask)] = read_word(reader->batch, c, sample->sp);
}

static void read_branches(struct sample_reader *reader, struct decoded_sample *sample)
{
    sample->branch_count = 0;
    sample->branch_hw_index = -1;
    if (!(sample->flags & WIRE_SAMPLE_BRANCHES))
        return;
    struct cursor *c = &reader->columns[WIRE_COLUMN_BRANCHES];
    bool has_checks =
        reader->batch->model.events.items[sample->model.event].flags & WIRE_EVENT_STITCH_LBR;
    sample->branch_count = cursor_index(c, WIRE_MAX_BRANCHES + 1);
    uint64_t hw_index = cursor_varint(c);
    if (hw_index <= WIRE_MAX_BRANCHES)
        sample->branch_hw_index = (int32_t)hw_index - 1;
    for (uint32_t i = 0; i < sample->branch_count; i++) {
        sample->branches[i].from = cursor_index(c, reader->batch->addresses.count);
        sample->branches[i].check = has_checks ? (uint32_t)cursor_varint(c) : 0;
    }
}

bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample)
{
    const struct decoded_batch *batch = reader->batch;
    if (reader->position == batch->sample_count)
        return false;
    read_head(reader, sample);
    if (reader->columns[WIRE_COLUMN_HEADS].failed)
        return false;
    struct cursor *chains = &reader->columns[WIRE_COLUMN_CHAINS];
    sample->ip = cursor_index(chains, batch->addresses.count);
    sample->kernel_depth = read_chain(batch, chains, sample->kernel_chain);
    sample->user_depth =
        sample->flags & WIRE_SAMPLE_USER_CHAIN ? read_chain(batch, chains, sample->user_chain) : 0;
    read_stack(reader, sample);
    read_registers(reader, sample);
    read_branches(reader, sample);
    sample->raw = sample->flags & WIRE_SAMPLE_RAW
                      ? cursor_take(&reader->columns[WIRE_COLUMN_RAW], sample->copy_bytes)
                      : NULL;
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].failed)
            return false;
    reader->position++;
    return true;
}

bool sample_reader_finish(const struct sample_reader *reader, struct error *err)
{
    for (size_t i = WIRE_COLUMN_HEADS; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].failed)
            return error_set(err, ERROR_INPUT, "sample %zu is cut short or out of range in '%s'",
                             reader->position, wire_column_names[i]);
    for (size_t i = WIRE_COLUMN_HEADS; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].left > 0)
            return error_set(err, ERROR_INPUT, "'%s' goes on after its last sample",
                             wire_column_names[i]);
    return true;
}
