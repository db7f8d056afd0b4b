#include "agent/encode/sample_encoder.h"

#include "shared/base/text.h"

/* The user registers of a sample, by DWARF number. */
struct user_state {
    const struct arch *arch;
    uint32_t known; /* A bit for each of values; never that of sp. */
    uint64_t values[ARCH_REGISTER_COUNT];
    bool has_pc, has_sp;
    uint64_t pc, sp;
};

void sample_encoder_deinit(struct sample_encoder *encoder)
{
    ARRAY_FREE(encoder->kernel_chain);
    ARRAY_FREE(encoder->user_chain);
    ARRAY_FREE(encoder->words);
}

static void put(struct sample_encoder *encoder, enum wire_column column, uint64_t value)
{
    buffer_append_varint(&encoder->writer->columns[column], value);
}

static bool has_wide_addresses(const struct sample_encoder *encoder)
{
    return encoder->host_arch && encoder->host_arch->word_bytes == 8;
}

/* perf's number for the program counter of a process that cannot be unwound, or -1. */
static int foreign_pc_number(const char *host, uint64_t perf_mask)
{
    static const struct {
        const char *prefix;
        int number;
    } known[] = {{"aarch64", 32}, {"arm64", 32},    {"aarch64", 15}, {"arm", 15},
                 {"riscv", 0},    {"loongarch", 0}, {"ppc", 32}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (text_starts_with(host, known[i].prefix) && (perf_mask >> known[i].number & 1))
            return known[i].number;
    return -1;
}

static void read_foreign_pc(struct user_state *user, const char *host, uint64_t perf_mask,
                            struct cursor values)
{
    int number = foreign_pc_number(host, perf_mask);
    if (number < 0)
        return;
    cursor_take_array(&values, __builtin_popcountll(perf_mask & ((UINT64_C(1) << number) - 1)),
                      sizeof(uint64_t));
    user->pc = cursor_u64(&values);
    user->has_pc = !values.failed && user->pc != RECORD_UNKNOWN_REGISTER;
}

static void read_registers(struct user_state *user, uint64_t perf_mask, struct cursor values)
{
    const struct arch *arch = user->arch;
    for (; perf_mask && values.left > 0; perf_mask &= perf_mask - 1) {
        unsigned perf_number = (unsigned)__builtin_ctzll(perf_mask);
        if (perf_number >= arch->perf_register_count)
            break;
        uint64_t value = cursor_u64(&values);
        if (value == RECORD_UNKNOWN_REGISTER)
            continue;
        if (arch->word_bytes == 4)
            value = (uint32_t)value;
        unsigned number = arch->perf_registers[perf_number];
        if (number == ARCH_PC) {
            user->has_pc = true;
            user->pc = value;
        } else if (number == arch->sp) {
            user->has_sp = true;
            user->sp = value;
        } else if (number < ARCH_REGISTER_COUNT) {
            user->known |= UINT32_C(1) << number;
            user->values[number] = value;
        }
    }
}

/* A precise sample can mix the event's user ip with the registers of a later kernel entry. */
static void drop_kernel_registers(struct user_state *user)
{
    if (user->has_pc && user->pc >> 63)
        user->has_pc = false;
    if (user->has_sp && user->sp >> 63)
        *user = (struct user_state){user->arch, .has_pc = user->has_pc, .pc = user->pc};
}

/* Frames of a hypervisor or guest are left out. */
static void split_chain(struct sample_encoder *encoder, struct cursor chain)
{
    encoder->kernel_chain.count = encoder->user_chain.count = 0;
    encoder->has_user_marker = false;
    size_t most = WIRE_MAX_CHAIN;
    for (uint64_t context = 0; chain.left > 0;) {
        uint64_t entry = cursor_u64(&chain);
        if (entry >= (uint64_t)PERF_CONTEXT_MAX) {
            context = entry;
            encoder->has_user_marker |= context == (uint64_t)PERF_CONTEXT_USER;
        } else if (context == (uint64_t)PERF_CONTEXT_KERNEL && encoder->kernel_chain.count < most) {
            ARRAY_PUSH(encoder->kernel_chain, entry);
        } else if (context == (uint64_t)PERF_CONTEXT_USER && encoder->user_chain.count < most) {
            ARRAY_PUSH(encoder->user_chain, entry);
        }
    }
}

/* Then the ip belongs to an address space that we know nothing of. */
static bool is_in_other_system(const struct record *record)
{
    unsigned mode = record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
    return mode == PERF_RECORD_MISC_HYPERVISOR || mode == PERF_RECORD_MISC_GUEST_KERNEL ||
           mode == PERF_RECORD_MISC_GUEST_USER;
}

/* Where the address tells, it outranks the header, which skid can make wrong. */
static bool is_in_kernel(const struct sample_encoder *encoder, const struct record *record,
                         uint64_t ip)
{
    if (has_wide_addresses(encoder))
        return ip >> 63;
    return (record->misc & PERF_RECORD_MISC_CPUMODE_MASK) == PERF_RECORD_MISC_KERNEL;
}

static uint64_t sampled_ip(const struct sample_encoder *encoder, const struct perf_event_attr *attr,
                           const struct record_sample *sample, const struct user_state *user)
{
    if (sample->ip || (attr->sample_type & PERF_SAMPLE_IP))
        return sample->ip;
    if (encoder->kernel_chain.count > 0)
        return encoder->kernel_chain.items[0];
    return encoder->user_chain.count > 0 ? encoder->user_chain.items[0] : user->pc;
}

/* Until execve returns, the user registers are those of the program that is gone. */
static bool is_inside_exec(const struct sample_encoder *encoder, struct process *process,
                           const struct user_state *user, bool in_kernel)
{
    if (!process->is_starting)
        return false;
    uint64_t pc = user->has_pc ? user->pc : 0;
    if (!user->has_pc && encoder->user_chain.count > 0)
        pc = encoder->user_chain.items[0];
    process->is_starting = in_kernel && !mappings_find(process->mappings, pc);
    return process->is_starting;
}

static uint32_t kernel_address(struct sample_encoder *encoder, uint64_t runtime_addr)
{
    struct system *system = encoder->system;
    uint64_t offset = runtime_addr;
    struct binary *binary =
        system->find_kernel_code ? system->find_kernel_code(system, runtime_addr, &offset) : NULL;
    return batch_writer_kernel_address(encoder->writer, binary, offset);
}

static uint32_t user_address(struct sample_encoder *encoder, const struct process *process,
                             uint64_t runtime_addr)
{
    return batch_writer_user_address(encoder->writer, process,
                                     mappings_find(process->mappings, runtime_addr), runtime_addr);
}

static void put_kernel_chain(struct sample_encoder *encoder)
{
    put(encoder, WIRE_COLUMN_CHAINS, encoder->kernel_chain.count);
    ARRAY_EACH (entry, encoder->kernel_chain)
        put(encoder, WIRE_COLUMN_CHAINS, kernel_address(encoder, *entry));
}

/* In code without frame pointers the kernel walks into data, which must not leave the host. */
static void put_user_chain(struct sample_encoder *encoder, const struct process *process,
                           const struct arch *arch)
{
    uint64_t code_mask = mappings_code_mask(process->mappings, arch);
    const uint64_t *entries = encoder->user_chain.items;
    size_t count = MIN(encoder->user_chain.count, 1);
    while (count < encoder->user_chain.count &&
           mappings_find(process->mappings, entries[count] & code_mask))
        count++;
    put(encoder, WIRE_COLUMN_CHAINS, count);
    for (size_t i = 0; i < count; i++)
        put(encoder, WIRE_COLUMN_CHAINS, user_address(encoder, process, entries[i] & code_mask));
}

static void put_branches(struct sample_encoder *encoder, const struct process *process,
                         const struct record_sample *sample, bool with_checks)
{
    struct cursor entries = sample->branches;
    size_t count = MIN(entries.left / sizeof(struct perf_branch_entry), WIRE_MAX_BRANCHES);
    put(encoder, WIRE_COLUMN_BRANCHES, count);
    put(encoder, WIRE_COLUMN_BRANCHES,
        sample->branch_hw_index < WIRE_MAX_BRANCHES ? sample->branch_hw_index + 1 : 0);
    for (size_t i = 0; i < count; i++) {
        uint64_t from = cursor_u64(&entries), to_and_flags[2];
        cursor_read(&entries, to_and_flags, sizeof to_and_flags);
        put(encoder, WIRE_COLUMN_BRANCHES,
            has_wide_addresses(encoder) && from >> 63 ? kernel_address(encoder, from)
                                                      : user_address(encoder, process, from));
        if (with_checks)
            put(encoder, WIRE_COLUMN_BRANCHES,
                (uint32_t)map_key_of_bytes(to_and_flags, sizeof to_and_flags).low);
    }
}

static uint64_t tag(uint64_t payload, enum wire_word_kind kind)
{
    return payload * 4 + kind;
}

static uint64_t encode_word(struct sample_encoder *encoder, const struct process *process,
                            const struct scrub_word *word, uint64_t stack_base)
{
    if (!word->mapping)
        return tag(zigzag_encode(word->value - stack_base), WIRE_WORD_STACK);
    return tag(batch_writer_user_address(encoder->writer, process, word->mapping, word->value),
               WIRE_WORD_CODE);
}

static void put_registers(struct sample_encoder *encoder, const struct process *process,
                          const struct user_state *user, const struct scrubber *scrubber)
{
    uint64_t encoded[2 * ARCH_REGISTER_COUNT];
    size_t count = 0;
    uint32_t sent = user->known;
    for (uint32_t left = user->known; left; left &= left - 1) {
        int number = __builtin_ctz(left);
        uint64_t value = user->values[number];
        struct scrub_word word;
        if (value < SCRUB_SMALL_LIMIT) {
            encoded[count++] = tag(value, WIRE_WORD_SMALL);
        } else if (scrubber_keep(scrubber, value, &word)) {
            encoded[count++] = encode_word(encoder, process, &word, user->sp);
        } else if (encoder->writer->plan->keeps_raw_stacks) {
            encoded[count++] = tag(0, WIRE_WORD_LITERAL);
            encoded[count++] = value;
        } else {
            sent &= ~(UINT32_C(1) << number);
        }
    }
    put(encoder, WIRE_COLUMN_REGISTERS, sent);
    for (size_t i = 0; i < count; i++)
        put(encoder, WIRE_COLUMN_REGISTERS, encoded[i]);
}

static void put_stack(struct sample_encoder *encoder, const struct process *process,
                      const struct scrubber *scrubber, struct cursor stack,
                      struct batch_thread *row)
{
    ARRAY_RESERVE(encoder->words, stack.left / scrubber->word_bytes + 1);
    /* A leaf may leave sp unaligned, while its callers' words are aligned. */
    size_t lead_bytes = -scrubber->sp & (scrubber->word_bytes - 1);
    encoder->words.count =
        scrubber_scan(scrubber, cursor_from(stack, lead_bytes), encoder->words.items);

    uint64_t end = scrubber->sp + stack.left;
    put(encoder, WIRE_COLUMN_STACKS, zigzag_encode(end - row->last_stack_end));
    row->last_stack_end = end;
    put(encoder, WIRE_COLUMN_STACKS, stack.left);
    put(encoder, WIRE_COLUMN_STACKS, encoder->words.count);
    struct buffer *column = &encoder->writer->columns[WIRE_COLUMN_STACKS];
    uint8_t *out = buffer_reserve(column, encoder->words.count * 2 * VARINT_MAX_BYTES);
    uint32_t next_position = 0;
    ARRAY_EACH (word, encoder->words) {
        uint64_t own_addr = scrubber->sp + lead_bytes + word->position * scrubber->word_bytes;
        out = varint_write(out, word->position - next_position);
        out = varint_write(out, encode_word(encoder, process, word, own_addr));
        next_position = word->position + 1;
    }
    column->size = (size_t)(out - column->data);
}

/* Returns the flags for what it wrote. */
static unsigned put_user_part(struct sample_encoder *encoder, const struct process *process,
                              const struct user_state *user, uint32_t ip_index, struct cursor stack,
                              struct batch_thread *row)
{
    unsigned flags = 0;
    if (encoder->has_user_marker) {
        put_user_chain(encoder, process, user->arch);
        flags |= WIRE_SAMPLE_USER_CHAIN;
    }
    if (user->has_pc) {
        uint32_t pc_index = user_address(encoder, process, user->pc);
        put(encoder, WIRE_COLUMN_REGISTERS, pc_index == ip_index ? 0 : pc_index + 1);
        flags |= WIRE_SAMPLE_USER_PC;
    }
    if (!user->known && !user->has_sp)
        return flags;

    struct scrubber scrubber;
    scrubber_init(&scrubber, user->arch, process->mappings, user->sp,
                  user->has_sp ? stack : (struct cursor){0});
    put_registers(encoder, process, user, &scrubber);
    flags |= WIRE_SAMPLE_REGISTERS;
    if (!user->has_sp)
        return flags;

    put_stack(encoder, process, &scrubber, stack, row);
    flags |= WIRE_SAMPLE_STACK;
    if (encoder->writer->plan->keeps_raw_stacks) {
        buffer_append(&encoder->writer->columns[WIRE_COLUMN_RAW], stack.at, stack.left);
        flags |= WIRE_SAMPLE_RAW;
    }
    return flags;
}

void sample_encoder_add(struct sample_encoder *encoder, uint32_t event, uint64_t second,
                        const struct record *record, const struct thread *thread,
                        enum thread_state state)
{
    struct batch_writer *writer = encoder->writer;
    const struct record_sample *sample = &record->sample;
    struct batch_thread *row = batch_writer_thread(writer, thread, state);
    const struct plan_event *source = &writer->plan->events.items[event];
    bool is_32_bit = sample->register_abi == PERF_SAMPLE_REGS_ABI_32 ||
                     (encoder->host_arch && !has_wide_addresses(encoder));
    struct user_state user = {.arch = arch_of_process(encoder->host_arch, is_32_bit)};
    if (user.arch) {
        read_registers(&user, source->attr.sample_regs_user, sample->registers);
        drop_kernel_registers(&user);
    } else {
        read_foreign_pc(&user, writer->plan->arch, source->attr.sample_regs_user,
                        sample->registers);
    }
    split_chain(encoder, sample->chain);

    uint64_t ip = sampled_ip(encoder, &source->attr, sample, &user);
    bool in_kernel = is_in_kernel(encoder, record, ip);
    uint32_t ip_index = is_in_other_system(record) ? batch_writer_kernel_address(writer, NULL, ip)
                        : in_kernel                ? kernel_address(encoder, ip)
                                                   : user_address(encoder, thread->process, ip);
    put(encoder, WIRE_COLUMN_CHAINS, ip_index);
    put_kernel_chain(encoder);
    unsigned flags = is_32_bit ? WIRE_SAMPLE_32_BIT : 0;
    if (!is_inside_exec(encoder, thread->process, &user, in_kernel)) {
        flags |= put_user_part(encoder, thread->process, &user, ip_index, sample->stack, row);
        if (plan_event_has_lbr(source)) {
            put_branches(encoder, thread->process, sample,
                         plan_event_stitches(writer->plan, source));
            flags |= WIRE_SAMPLE_BRANCHES;
        }
    }

    uint64_t weight = MIN(sample->period, WIRE_MAX_WEIGHT);
    put(encoder, WIRE_COLUMN_HEADS, row->row);
    put(encoder, WIRE_COLUMN_HEADS, event);
    put(encoder, WIRE_COLUMN_HEADS, second);
    put(encoder, WIRE_COLUMN_HEADS, flags);
    put(encoder, WIRE_COLUMN_HEADS, weight == writer->last_weights[event] ? 0 : weight + 1);
    writer->last_weights[event] = weight;
    writer->batch->sample_count++;
    writer->batch->samples_by_event.items[event]++;
}
