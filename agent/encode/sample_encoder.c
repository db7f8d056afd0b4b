#include "agent/encode/sample_encoder.h"

static inline void put(struct batch_writer *writer, enum wire_column column, uint64_t value)
{
    buffer_append_varint(&writer->open.columns[column], value);
}

static uint32_t user_address(struct batch_writer *writer, const struct process *process,
                             uint64_t runtime_addr)
{
    const struct mapping *mapping = mappings_find(process->mappings, runtime_addr);
    return batch_writer_user_address(writer, process, mapping, runtime_addr);
}

static uint32_t ip_address(struct batch_writer *writer, const struct process *process,
                           const struct scrubbed_header *header)
{
    if (header->ip_space == SPACE_USER)
        return user_address(writer, process, header->ip);
    if (header->ip_space == SPACE_KERNEL)
        return batch_writer_kernel_address(writer, header->ip);
    return batch_writer_other_kernel_address(writer, header->ip);
}

static uint64_t tag(uint64_t payload, enum wire_word_kind kind)
{
    return payload * 4 + kind;
}

/* Encodes a code address as its index in the batch, and a stack address as its distance from
 * stack_base. */
static inline uint64_t encode_address(struct batch_writer *writer, const struct process *process,
                                      const struct scrubbed_word *word, uint64_t stack_base)
{
    if (word->kind == WIRE_WORD_STACK)
        return tag(zigzag_encode(word->value - stack_base), WIRE_WORD_STACK);
    return tag(batch_writer_user_address(writer, process, word->mapping, word->value),
               WIRE_WORD_CODE);
}

static void put_registers(struct batch_writer *writer, const struct process *process,
                          const struct scrubbed_sample *sample)
{
    uint32_t mask = 0;
    ARRAY_EACH (word, sample->registers.list)
        mask |= UINT32_C(1) << word->position;
    put(writer, WIRE_COLUMN_REGISTERS, mask);
    ARRAY_EACH (word, sample->registers.list) {
        uint64_t encoded = word->value;
        if (word->kind == WIRE_WORD_LITERAL)
            put(writer, WIRE_COLUMN_REGISTERS, tag(0, WIRE_WORD_LITERAL));
        else if (word->kind == WIRE_WORD_SMALL)
            encoded = tag(word->value, WIRE_WORD_SMALL);
        else
            encoded = encode_address(writer, process, word, sample->header.sp);
        put(writer, WIRE_COLUMN_REGISTERS, encoded);
    }
}

static void put_stack(struct batch_writer *writer, const struct process *process,
                      const struct scrubbed_sample *sample, struct batch_thread *thread)
{
    const struct scrubbed_header *header = &sample->header;
    const struct scrubbed_word *words = sample->stack.list.items;
    size_t count = sample->stack.list.count;
    uint64_t end = header->sp + header->stack_bytes;
    put(writer, WIRE_COLUMN_STACKS, zigzag_encode(end - thread->last_stack_end));
    thread->last_stack_end = end;
    put(writer, WIRE_COLUMN_STACKS, header->stack_bytes);
    put(writer, WIRE_COLUMN_STACKS, count);

    struct buffer *column = &writer->open.columns[WIRE_COLUMN_STACKS];
    uint8_t *out = buffer_reserve(column, count * 2 * VARINT_MAX_BYTES);
    uint64_t word_bytes = header->word_bytes;
    uint64_t first_addr = (header->sp + word_bytes - 1) & -word_bytes;
    uint32_t next_position = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t position = words[i].position;
        uint64_t own_addr = first_addr + position * word_bytes;
        out = varint_write(out, position - next_position);
        out = varint_write(out, encode_address(writer, process, &words[i], own_addr));
        next_position = position + 1;
    }
    column->size = (size_t)(out - column->data);
}

static void put_branches(struct batch_writer *writer, const struct process *process,
                         const struct scrubbed_sample *sample, bool with_checks)
{
    uint64_t hw_index = sample->header.branch_hw_index;
    put(writer, WIRE_COLUMN_BRANCHES, sample->branches.count);
    put(writer, WIRE_COLUMN_BRANCHES, hw_index < WIRE_MAX_BRANCHES ? hw_index + 1 : 0);
    ARRAY_EACH (branch, sample->branches) {
        put(writer, WIRE_COLUMN_BRANCHES,
            branch->is_in_kernel ? batch_writer_kernel_address(writer, branch->from)
                                 : user_address(writer, process, branch->from));
        if (with_checks)
            put(writer, WIRE_COLUMN_BRANCHES, branch->check);
    }
}

void sample_encode(struct batch_writer *writer, const struct scrubbed_sample *sample,
                   uint32_t event, uint64_t second, const struct thread *thread,
                   enum thread_state state)
{
    const struct scrubbed_header *header = &sample->header;
    const struct process *process = thread->process;
    struct batch_thread *batch_thread = batch_writer_thread(writer, thread, state);
    writer->sample_time_ns = header->time_ns;

    uint32_t ip_index = ip_address(writer, process, header);
    put(writer, WIRE_COLUMN_CHAINS, ip_index);
    put(writer, WIRE_COLUMN_CHAINS, sample->kernel_chain.count);
    ARRAY_EACH (entry, sample->kernel_chain)
        put(writer, WIRE_COLUMN_CHAINS, batch_writer_kernel_address(writer, *entry));
    if (header->parts & WIRE_SAMPLE_USER_CHAIN) {
        put(writer, WIRE_COLUMN_CHAINS, sample->user_chain.count);
        ARRAY_EACH (entry, sample->user_chain)
            put(writer, WIRE_COLUMN_CHAINS, user_address(writer, process, *entry));
    }
    if (header->parts & WIRE_SAMPLE_USER_PC) {
        uint32_t pc_index = user_address(writer, process, header->pc);
        put(writer, WIRE_COLUMN_REGISTERS, pc_index == ip_index ? 0 : pc_index + 1);
    }
    if (header->parts & WIRE_SAMPLE_REGISTERS)
        put_registers(writer, process, sample);
    if (header->parts & WIRE_SAMPLE_STACK)
        put_stack(writer, process, sample, batch_thread);
    if (header->parts & WIRE_SAMPLE_RAW)
        buffer_append(&writer->open.columns[WIRE_COLUMN_RAW], sample->raw_stack.at,
                      sample->raw_stack.left);
    if (header->parts & WIRE_SAMPLE_BRANCHES)
        put_branches(writer, process, sample,
                     plan_event_stitches(writer->plan, &writer->plan->events.items[event]));

    uint64_t weight = MIN(header->weight, WIRE_MAX_WEIGHT);
    put(writer, WIRE_COLUMN_HEADS, batch_thread->row);
    put(writer, WIRE_COLUMN_HEADS, event);
    put(writer, WIRE_COLUMN_HEADS, second);
    put(writer, WIRE_COLUMN_HEADS, header->parts);
    put(writer, WIRE_COLUMN_HEADS, weight == writer->last_weights[event] ? 0 : weight + 1);
    writer->last_weights[event] = weight;
    writer->open.batch->sample_count++;
    writer->open.batch->samples_by_event.items[event]++;
}
