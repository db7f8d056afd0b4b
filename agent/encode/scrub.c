/* The rules for what leaves the host are all in this file:
 *
 *   stack words   are kept if they are code addresses, or aligned addresses on the same stack
 *   registers     are kept if they are code or stack addresses, or numbers below 4096
 *   a user chain  is cut at the first caller that is not a code address
 *   but its tail  is all that is kept beside a stack copy, and may have 0 for one such caller
 *   a runtime     gives names, files and lines, and stack or code addresses that place its frames
 *   ip, pc, sp    are always kept, as are the kernel chain and the addresses of branches
 *
 * With --stack-data raw, the other registers and the whole stack copy are kept as well.
 *
 * Scanning the stack copy is most of the agent's work, so it has two steps. A filter tests 64 words
 * at a time against three address ranges. Only the few words that pass are then looked up in the
 * process's mappings. */
#include "agent/encode/scrub.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "shared/base/text.h"

#define BELOW_SP_BYTES 256       /* Covers the red zone, and registers that an epilogue popped. */
#define ABOVE_SP_BYTES (8 * MIB) /* The usual limit on a stack's size. */
#define SMALL_NUMBER_LIMIT 4096  /* Some unwind rules need a small count in a register. */
#define PREFETCH_DISTANCE_BYTES (2 * KIB)

/* The user registers of a raw sample. */
struct user_registers {
    uint32_t known;   /* A bit for each entry of values that is set. sp is kept apart. */
    uint64_t *values; /* Indexed by DWARF number. */
    bool has_pc, has_sp;
    uint64_t pc, sp;
};

/* Says where the code and the stack of one sample's thread lie. */
struct memory_layout {
    struct scrub_filter filter;
    const struct mappings *mappings;
    /* Mappings that start in this range are the stack and not code. A stack can be executable, or
     * can lie where code has been unmapped, because the kernel does not report unmapping. */
    uint64_t stack_start, stack_limit;
    /* A file whose code comes first is reported as one executable mapping that covers its data too.
     * If the stack is a static array there, this is that mapping, and it is code below the stack.
     */
    const struct mapping *enclosing_file;
    uint64_t sp;
    size_t word_bytes;
};

void scrubbed_sample_deinit(struct scrubbed_sample *sample)
{
    ARRAY_FREE(sample->kernel_chain);
    ARRAY_FREE(sample->user_chain);
    ARRAY_FREE(sample->registers.list);
    ARRAY_FREE(sample->stack.list);
    ARRAY_FREE(sample->branches);
    ARRAY_FREE(sample->runtime_stack);
    ARRAY_EACH (stretch, sample->stretches)
        ARRAY_FREE(stretch->stack.list);
    ARRAY_FREE(sample->stretches);
}

struct scrubbed_stretch *scrubbed_sample_stretch(struct scrubbed_sample *sample, size_t index)
{
    while (sample->stretches.count <= index)
        ARRAY_PUSH(sample->stretches, (struct scrubbed_stretch){0});
    return &sample->stretches.items[index];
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

/* AVX2 compares only signed numbers, so both sides have their top bit flipped first. */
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

/* Returns whether a mapping that overlaps the stack copy is stale, because the stack now lies
 * there. The overlap alone does not prove it, since the kernel copies on past the top of the stack.
 * The contents do: code never holds addresses of the stack, and code from a file never holds the
 * runtime addresses of other code. */
static bool holds_stack_data(const struct memory_layout *layout, const struct mapping *mapping,
                             struct cursor stack)
{
    size_t word_bytes = layout->word_bytes;
    size_t end = MIN(mapping->end - layout->sp, stack.left) / word_bytes;
    for (size_t i = (mapping->start - layout->sp) / word_bytes; i < end; i++) {
        uint64_t value = read_word(stack.at, i, word_bytes);
        if (range_holds((struct scrub_range){layout->sp, stack.left}, value))
            return true;
        /* Low addresses are ignored, because instruction bytes can equal them by chance. */
        uint64_t code_addr = value & layout->filter.code_mask;
        if (mapping->binary && code_addr > UINT32_MAX &&
            range_holds(layout->filter.code[1], code_addr) &&
            mappings_find(layout->mappings, code_addr))
            return true;
    }
    return false;
}

/* Works out where a sample's code and stack lie. sp is 0 if it is unknown. The stack copy starts at
 * sp, and may be empty. */
static void layout_init(struct memory_layout *layout, const struct arch *arch,
                        const struct mappings *mappings, uint64_t sp, struct cursor stack)
{
    *layout = (struct memory_layout){.filter.code_mask = mappings_code_mask(mappings, arch),
                                     .mappings = mappings,
                                     .stack_start = sp,
                                     .stack_limit = UINT64_MAX,
                                     .sp = sp,
                                     .word_bytes = arch->word_bytes};
    if (sp >= BELOW_SP_BYTES)
        layout->filter.stack =
            (struct scrub_range){sp - BELOW_SP_BYTES, BELOW_SP_BYTES + ABOVE_SP_BYTES};
    if (!mappings)
        return;

    const struct mapping *first = mappings->list.items, *last = first + mappings->list.count - 1;
    const struct mapping *after_gap = first + mappings->widest_gap;
    layout->filter.code[1] = (struct scrub_range){after_gap->start, last->end - after_gap->start};
    if (after_gap != first)
        layout->filter.code[0] =
            (struct scrub_range){first->start, after_gap[-1].end - first->start};

    const struct mapping *code = mappings_from(mappings, sp);
    if (!code)
        return;
    if (code->start <= sp) {
        layout->stack_start = code->start;
        if (code->binary && code->file_offset == 0)
            layout->enclosing_file = code;
        code++;
    }
    for (const struct mapping *m = code; m <= last && m->start - sp < stack.left; m++)
        if (holds_stack_data(layout, m, stack))
            code = m + 1;
    if (code <= last)
        layout->stack_limit = code->start;
}

/* Returns whether the value is a code or stack address. If so, fills in word except its
 * position. */
static inline bool classify_address(const struct memory_layout *layout, uint64_t value,
                                    struct scrubbed_word *word)
{
    /* No code lies between sp and stack_limit, so most stack addresses need no lookup. */
    bool is_near_stack = range_holds(layout->filter.stack, value);
    if (!is_near_stack || value < layout->sp || value >= layout->stack_limit) {
        uint64_t code_addr = value & layout->filter.code_mask;
        const struct mapping *mapping = mappings_find(layout->mappings, code_addr);
        if (mapping &&
            (mapping->start < layout->stack_start || mapping->start >= layout->stack_limit ||
             (mapping == layout->enclosing_file && code_addr < layout->filter.stack.start))) {
            word->value = code_addr;
            word->mapping = mapping;
            word->kind = WIRE_WORD_CODE;
            return true;
        }
    }
    word->value = value;
    word->mapping = NULL;
    word->kind = WIRE_WORD_STACK;
    return is_near_stack;
}

/* An unaligned stack address points into a string, as those of argv and environ do, and the
 * unwinder does not need it. The exception is the sp that a signal frame saved, which is unaligned
 * if the signal interrupted a leaf function. That sp is recognised by the pc that follows it. */
static size_t drop_unaligned_pointers(struct scrubbed_word *words, size_t count, size_t word_bytes)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (words[i].kind == WIRE_WORD_STACK && (words[i].value & (word_bytes - 1)) != 0) {
            bool precedes_pc = i + 1 < count && words[i + 1].kind == WIRE_WORD_CODE &&
                               words[i + 1].position == words[i].position + 1;
            if (!precedes_pc)
                continue;
        }
        words[kept++] = words[i];
    }
    return kept;
}

/* The stack copy is seldom in a CPU cache, and hardware prefetching stops at each page boundary. */
static void prefetch_block(struct cursor stack, size_t start)
{
    size_t end = MIN(start + SCRUB_BLOCK_WORDS * sizeof(uint64_t), stack.left);
    for (size_t offset = start; offset < end; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(stack.at + offset);
}

static void scrub_stack(const struct memory_layout *layout, struct cursor stack,
                        struct scrubbed_words *out)
{
    /* A leaf function may leave sp unaligned, but the words of its callers are aligned. */
    size_t word_bytes = layout->word_bytes;
    stack = cursor_from(stack, -layout->sp & (word_bytes - 1));
    size_t total = stack.left / word_bytes, kept = 0;
    ARRAY_RESERVE(out->list, total + 1);
    struct scrubbed_word *words = out->list.items;
    for (size_t first = 0; first < total; first += SCRUB_BLOCK_WORDS) {
        prefetch_block(stack, first * word_bytes + PREFETCH_DISTANCE_BYTES);
        uint64_t passed = scrub_filter_block(&layout->filter, stack.at + first * word_bytes,
                                             MIN(total - first, SCRUB_BLOCK_WORDS), word_bytes);
        for (; passed; passed &= passed - 1) {
            size_t position = first + (size_t)__builtin_ctzll(passed);
            uint64_t value = read_word(stack.at, position, word_bytes);
            words[kept].position = (uint32_t)position;
            kept += classify_address(layout, value, &words[kept]);
        }
    }
    out->list.count = drop_unaligned_pointers(words, kept, word_bytes);
}

static void scrub_registers(const struct memory_layout *layout, const struct user_registers *user,
                            bool keeps_all, struct scrubbed_words *out)
{
    ARRAY_RESERVE(out->list, ARCH_REGISTER_COUNT);
    size_t kept = 0;
    for (uint32_t left = user->known; left; left &= left - 1) {
        struct scrubbed_word *word = &out->list.items[kept];
        uint32_t number = (uint32_t)__builtin_ctz(left);
        uint64_t value = user->values[number];
        *word = (struct scrubbed_word){.value = value, .position = number, .kind = WIRE_WORD_SMALL};
        if (value >= SMALL_NUMBER_LIMIT && !classify_address(layout, value, word)) {
            if (!keeps_all)
                continue;
            word->kind = WIRE_WORD_LITERAL;
        }
        kept++;
    }
    out->list.count = kept;
}

/* Cuts the user callchain at the first caller that is not a code address. In code without frame
 * pointers the kernel walks into the program's data, and reports that data as callers. */
static void scrub_user_chain(const struct mappings *mappings, const struct arch *arch,
                             struct scrubbed_sample *sample)
{
    uint64_t code_mask = mappings_code_mask(mappings, arch);
    for (size_t i = 0; i < sample->user_chain.count; i++) {
        uint64_t *entry = &sample->user_chain.items[i];
        *entry &= code_mask;
        if (i > 0 && !mappings_find(mappings, *entry)) /* The leaf is always kept. */
            sample->user_chain.count = i;
    }
}

/* Returns the frame record at this address, or NULL if it is not wholly in the stack copy. */
static const uint8_t *record_at(const struct memory_layout *layout, struct cursor stack,
                                uint64_t runtime_addr)
{
    uint64_t offset = runtime_addr - layout->sp;
    bool is_copied = offset < stack.left && stack.left - offset >= 2 * layout->word_bytes;
    return is_copied ? stack.at + offset : NULL;
}

static bool returns_to(const struct memory_layout *layout, const uint8_t *record, uint64_t caller)
{
    return ((read_word(record, 1, layout->word_bytes) ^ caller) & layout->filter.code_mask) == 0;
}

/* Returns the address of the first frame record in the copy that returns to `caller`, or 0. */
static uint64_t find_record(const struct memory_layout *layout, struct cursor stack,
                            uint64_t caller)
{
    const uint8_t *record;
    for (uint64_t at = layout->sp; (record = record_at(layout, stack, at));
         at += layout->word_bytes)
        if (returns_to(layout, record, caller))
            return at;
    return 0;
}

/* Copies the entries of a chain for as long as they are code addresses, and returns their number.
 * One other word between two of them becomes 0, because Go's entry for callbacks from C has a
 * second frame record, with no return address. */
static size_t copy_callers(const struct memory_layout *layout, const uint64_t *chain, size_t count,
                           uint64_t *out)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        struct scrubbed_word word;
        bool is_code = classify_address(layout, chain[i], &word) && word.kind == WIRE_WORD_CODE;
        if (!is_code && (i == 0 || i > kept))
            break;
        out[i] = is_code ? word.value : 0;
        if (is_code)
            kept = i + 1;
    }
    return kept;
}

/* Reduces the user callchain to its tail, which starts at the first frame record outside the stack
 * copy. The collector finds the earlier records in the copy, so the tail is of use only if they
 * give the same callers as the kernel found. Returns whether a tail is left.
 *
 * Go puts the innermost record just below sp: always on arm64, and on x86-64 while it clears or
 * copies a large value. The copy lacks that record, so the frame pointer is moved on to the next.
 */
static bool keep_chain_tail(const struct memory_layout *layout, const struct arch *arch,
                            struct user_registers *user, struct cursor stack,
                            struct scrubbed_sample *sample)
{
    uint64_t *chain = sample->user_chain.items;
    size_t count = sample->user_chain.count, word_bytes = layout->word_bytes, next = 1;
    sample->user_chain.count = 0;
    if (count < 2 || chain[0] != user->pc || !(user->known >> arch->fp & 1))
        return false;
    uint64_t first_fp = user->values[arch->fp];
    if (first_fp < user->sp && user->sp - first_fp <= 2 * word_bytes) {
        first_fp = count > 2 ? find_record(layout, stack, chain[++next]) : 0;
        if (!first_fp)
            return false;
    }
    const uint8_t *record;
    for (uint64_t fp = first_fp; next < count && (record = record_at(layout, stack, fp)); next++) {
        if ((fp & (word_bytes - 1)) != 0 || !returns_to(layout, record, chain[next]))
            return false;
        fp = read_word(record, 0, word_bytes);
    }
    user->values[arch->fp] = first_fp;
    sample->user_chain.count = copy_callers(layout, chain + next, count - next, chain);
    return sample->user_chain.count > 0;
}

static bool has_64_bit_addresses(const struct scrubber *scrubber)
{
    return scrubber->host_arch && scrubber->host_arch->word_bytes == 8;
}

/* Copies the source and the target of each taken branch, as two entries. */
static void scrub_taken_branches(const struct scrubber *scrubber, struct cursor entries,
                                 struct scrubbed_sample *out)
{
    while (entries.left >= sizeof(struct perf_branch_entry) &&
           out->branches.count < WIRE_MAX_BRANCHES) {
        for (int side = 0; side < 2; side++) {
            struct scrubbed_branch entry = {.from = cursor_u64(&entries)};
            entry.is_in_kernel = has_64_bit_addresses(scrubber) && entry.from >> 63;
            ARRAY_PUSH(out->branches, entry);
        }
        cursor_u64(&entries); /* Skip the flags. */
    }
}

/* Copies the calls from the last branch record (LBR). A call's target is needed only to recognise
 * the same call in two samples, so a hash of it is sent instead. */
static void scrub_branches(const struct scrubber *scrubber, const struct plan_event *event,
                           struct cursor entries, struct scrubbed_sample *out)
{
    bool needs_checks = plan_event_stitches(scrubber->plan, event);
    size_t count = MIN(entries.left / sizeof(struct perf_branch_entry), WIRE_MAX_BRANCHES);
    ARRAY_RESERVE(out->branches, count);
    out->branches.count = count;
    ARRAY_EACH (branch, out->branches) {
        uint64_t to_and_flags[2];
        branch->from = cursor_u64(&entries);
        cursor_read(&entries, to_and_flags, sizeof to_and_flags);
        branch->is_in_kernel = has_64_bit_addresses(scrubber) && branch->from >> 63;
        branch->check =
            needs_checks ? (uint32_t)map_key_of_bytes(to_and_flags, sizeof to_and_flags).low : 0;
    }
}

/* Reads the user pc on an architecture that farstack cannot unwind. Nothing else of the registers
 * or the stack is sent. */
static void read_pc_only(const char *host_arch_name, uint64_t perf_mask, struct cursor values,
                         struct user_registers *user)
{
    static const struct {
        const char *prefix;
        int perf_number;
    } pcs[] = {{"aarch64", 32}, {"arm64", 32},    {"aarch64", 15}, {"arm", 15},
               {"riscv", 0},    {"loongarch", 0}, {"ppc", 32}};
    for (size_t i = 0; i < COUNT_OF(pcs); i++) {
        uint64_t bit = UINT64_C(1) << pcs[i].perf_number;
        if (!text_starts_with(host_arch_name, pcs[i].prefix) || !(perf_mask & bit))
            continue;
        cursor_take_array(&values, __builtin_popcountll(perf_mask & (bit - 1)), sizeof(uint64_t));
        user->pc = cursor_u64(&values);
        user->has_pc = !values.failed && user->pc != RECORD_UNKNOWN_REGISTER;
        return;
    }
}

static void read_registers(const struct arch *arch, uint64_t perf_mask, struct cursor values,
                           struct user_registers *user)
{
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
    /* A precise sample can combine a user ip with the registers of a later entry into the kernel.
     * Such registers hold kernel addresses, which is how we recognise and drop them. */
    if (user->pc >> 63)
        user->has_pc = false;
    if (user->sp >> 63) {
        user->has_sp = false;
        user->sp = user->known = 0;
    }
}

/* Sorts the entries of a callchain into kernel and user addresses, and drops those of a hypervisor
 * or a guest. Returns whether the chain has a user part, even an empty one. */
static bool split_chain(struct cursor chain, struct scrubbed_sample *out)
{
    size_t count = chain.left / sizeof(uint64_t), kernel_count = 0, user_count = 0;
    ARRAY_RESERVE(out->kernel_chain, count);
    ARRAY_RESERVE(out->user_chain, count);
    bool has_user_part = false;
    uint64_t context = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t entry = read_word(chain.at, i, sizeof entry);
        if (entry >= (uint64_t)PERF_CONTEXT_MAX) {
            context = entry;
            has_user_part |= context == (uint64_t)PERF_CONTEXT_USER;
        } else if (context == (uint64_t)PERF_CONTEXT_KERNEL) {
            out->kernel_chain.items[kernel_count++] = entry;
        } else if (context == (uint64_t)PERF_CONTEXT_USER) {
            out->user_chain.items[user_count++] = entry;
        }
    }
    out->kernel_chain.count = MIN(kernel_count, WIRE_MAX_CHAIN);
    out->user_chain.count = MIN(user_count, WIRE_MAX_CHAIN);
    return has_user_part;
}

static void scrub_stretch(const struct runtime_frame *leave, struct cursor stack,
                          const struct arch *arch, const struct mappings *mappings,
                          struct scrubbed_sample *out)
{
    struct memory_layout layout;
    layout_init(&layout, arch, mappings, leave->stack_addr, stack);
    struct scrubbed_stretch *stretch = scrubbed_sample_stretch(out, out->header.stretch_count++);
    stretch->header = (struct stretch_header){
        leave->fp - leave->stack_addr < ABOVE_SP_BYTES ? leave->fp : 0, stack.left};
    scrub_stack(&layout, stack, &stretch->stack);
}

/* sp is 0 if the sample has no stack copy, without which a boundary's stack address is of no use.
 */
static void scrub_runtime_stack(struct cursor frames, const struct arch *arch,
                                const struct mappings *mappings, uint64_t sp,
                                struct scrubbed_sample *out)
{
    while (frames.left >= sizeof(struct runtime_frame)) {
        struct runtime_frame frame;
        cursor_read(&frames, &frame, sizeof frame);
        struct cursor stack = cursor_split(&frames, frame.stack_bytes);
        uint64_t code_addr =
            frame.code_addr && mappings_find(mappings, frame.code_addr) ? frame.code_addr : 0;
        uint64_t stack_addr = sp && frame.stack_addr - sp < ABOVE_SP_BYTES ? frame.stack_addr : 0;
        struct scrubbed_item item = {stack_addr, code_addr, .kind = frame.kind};
        if (frame.kind == WIRE_ITEM_FRAME) {
            item = (struct scrubbed_item){frame.function, code_addr, frame.line, frame.kind,
                                          frame.language};
        } else if (frame.kind == WIRE_ITEM_AT_UNKNOWN && (stack_addr || code_addr)) {
            item.kind = stack_addr ? WIRE_ITEM_AT_STACK : WIRE_ITEM_AT_FUNCTION;
        } else if (frame.kind == WIRE_ITEM_LEAVE) {
            /* The stack was copied from this address, so it is one, even without sp to compare
             * with. */
            if (!arch || !code_addr || (!stack_addr && stack.left == 0))
                return;
            item.value = frame.stack_addr;
            scrub_stretch(&frame, stack, arch, mappings, out);
        } else if (frame.kind == WIRE_ITEM_ENTER && !stack_addr && out->header.stretch_count > 0) {
            uint64_t last_sp = out->runtime_stack.items[out->runtime_stack.count - 1].value;
            item.value = frame.stack_addr - last_sp < ABOVE_SP_BYTES ? frame.stack_addr : 0;
        }
        ARRAY_PUSH(out->runtime_stack, item);
        out->header.parts |= WIRE_SAMPLE_RUNTIME;
    }
}

void scrub_sample(const struct scrubber *scrubber, const struct plan_event *event,
                  const struct record *record, struct process *process, struct scrubbed_sample *out)
{
    const struct record_sample *raw = &record->sample;
    struct scrubbed_header *header = &out->header;
    out->branches.count = out->runtime_stack.count = 0;
    out->registers.list.count = out->stack.list.count = out->raw_stack.left = 0;

    bool is_32_bit = raw->register_abi == PERF_SAMPLE_REGS_ABI_32 ||
                     (scrubber->host_arch && !has_64_bit_addresses(scrubber));
    const struct arch *arch = arch_of_process(scrubber->host_arch, is_32_bit);
    uint64_t values[ARCH_REGISTER_COUNT];
    struct user_registers user = {.values = values};
    if (arch)
        read_registers(arch, event->attr.sample_regs_user, raw->registers, &user);
    else
        read_pc_only(scrubber->plan->arch, event->attr.sample_regs_user, raw->registers, &user);
    bool has_user_chain = split_chain(raw->chain, out);

    /* If the event records no ip, the innermost known address replaces it. */
    uint64_t ip = raw->ip, user_leaf = out->user_chain.count > 0 ? out->user_chain.items[0] : 0;
    if (!ip && !(event->attr.sample_type & PERF_SAMPLE_IP)) {
        ip = out->user_chain.count > 0 ? user_leaf : user.pc;
        if (out->kernel_chain.count > 0)
            ip = out->kernel_chain.items[0];
    }
    /* A counter's interrupt can arrive late (skid), so the record may wrongly say user or kernel
     * mode. On a 64-bit host, the top bit of the address decides instead. */
    unsigned mode = record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
    bool is_in_kernel = has_64_bit_addresses(scrubber) ? ip >> 63 : mode == PERF_RECORD_MISC_KERNEL;
    *header = (struct scrubbed_header){.time_ns = record->time_ns,
                                       .weight = raw->period,
                                       .ip = ip,
                                       .ip_space = is_in_kernel ? SPACE_KERNEL : SPACE_USER,
                                       .parts = is_32_bit ? WIRE_SAMPLE_32_BIT : 0};
    if (mode == PERF_RECORD_MISC_HYPERVISOR || mode == PERF_RECORD_MISC_GUEST_KERNEL ||
        mode == PERF_RECORD_MISC_GUEST_USER)
        header->ip_space = SPACE_FOREIGN;

    /* Until execve returns, the user registers belong to the previous program. If neither program
     * is position-independent, the old pc may lie in the new code, but the old stack is gone. */
    bool has_lost_stack = event->attr.sample_stack_user > 0 && raw->stack.left == 0;
    process->is_starting =
        process->is_starting && is_in_kernel &&
        (has_lost_stack || !mappings_find(process->mappings, user.has_pc ? user.pc : user_leaf));
    if (process->is_starting) {
        out->user_chain.count = 0;
        return;
    }
    bool has_copy = event->method == WIRE_METHOD_DWARF && arch && user.has_sp && user.has_pc;
    scrub_runtime_stack(raw->runtime_frames, arch, process->mappings, has_copy ? user.sp : 0, out);
    if (has_user_chain && !has_copy) {
        scrub_user_chain(process->mappings, arch, out);
        header->parts |= WIRE_SAMPLE_USER_CHAIN;
    }
    if (user.has_pc) {
        header->pc = user.pc;
        header->parts |= WIRE_SAMPLE_USER_PC;
    }
    if (plan_event_has_lbr(event)) {
        scrub_branches(scrubber, event, raw->branches, out);
        header->branch_hw_index = raw->branch_hw_index;
        header->parts |= WIRE_SAMPLE_BRANCHES;
    } else if (plan_event_has_taken_branches(event) && header->ip_space != SPACE_FOREIGN) {
        scrub_taken_branches(scrubber, raw->branches, out);
        header->branch_hw_index = UINT64_MAX;
        header->parts |= WIRE_SAMPLE_BRANCHES;
    }
    if (!arch || (!user.known && !user.has_sp))
        return;

    /* A runtime has walked its generated code, so the copy is needed only up to there. */
    struct cursor stack = user.has_sp ? raw->stack : (struct cursor){0};
    bool is_walked =
        out->runtime_stack.count > 0 && out->runtime_stack.items[0].kind == WIRE_ITEM_ENTER;
    if (is_walked && out->runtime_stack.items[0].value && !scrubber->plan->keeps_raw_stacks)
        stack.left = MIN(stack.left, out->runtime_stack.items[0].value - user.sp);
    struct memory_layout layout;
    layout_init(&layout, arch, process->mappings, user.sp, stack);
    if (has_copy && !is_walked && keep_chain_tail(&layout, arch, &user, stack, out))
        header->parts |= WIRE_SAMPLE_USER_CHAIN | WIRE_SAMPLE_CHAIN_TAIL;
    scrub_registers(&layout, &user, scrubber->plan->keeps_raw_stacks, &out->registers);
    header->parts |= WIRE_SAMPLE_REGISTERS;
    if (!user.has_sp)
        return;
    scrub_stack(&layout, stack, &out->stack);
    header->parts |= WIRE_SAMPLE_STACK;
    header->sp = user.sp;
    header->stack_bytes = (uint32_t)stack.left;
    header->word_bytes = arch->word_bytes;
    if (scrubber->plan->keeps_raw_stacks) {
        header->parts |= WIRE_SAMPLE_RAW;
        out->raw_stack = raw->stack;
    }
}
