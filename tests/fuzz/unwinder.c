/* Fuzzes the unwinder. The input supplies both a sample and the CFI rules that it is unwound
 * with, and then a runtime's stack to place in the result. */
#include "collector/unwind/callchain.h"
#include "collector/unwind/runtime_frames.h"
#include "tests/fuzz/fuzz.h"

enum {
    ADDRESS_COUNT = 4,
    SLOT_COUNT = 24,
    STACK_BASE = 0x7000
};

static struct unwind_rule rules[ADDRESS_COUNT];
static struct code_site sites[ADDRESS_COUNT];
static struct decoded_sample sample;

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    (void)inspector, (void)binary, (void)err;
    if (query->function)
        *query->function = (struct function_code){{{query->sites.items[0].offset, 2}}, 1};
    query->rules.count = 0;
    for (size_t i = 0; i < ADDRESS_COUNT; i++)
        ARRAY_PUSH(query->rules, rules[i]);
    ARRAY_EACH (site, query->sites)
        *site = sites[site->offset & SITE_WITHOUT_CFI ? 0 : site->offset];
    return true;
}

bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err)
{
    (void)table;
    return inspector_describe_sites(inspector, NULL, query, err);
}

static uint8_t next_byte(struct cursor *c)
{
    if (c->left == 0)
        return 0;
    c->left--;
    return *c->at++;
}

static int64_t read_operand(struct cursor *c)
{
    return (int64_t)zigzag_decode(cursor_varint(c));
}

/* Keeps each expression within its rule's operations, because the collector checks that in every
 * response of the inspector. */
static struct rule_value read_value(struct cursor *c, unsigned operation_count)
{
    struct rule_value value = {(int32_t)read_operand(c)};
    value.how = next_byte(c) % (RULE_EXPRESSION + 1);
    value.base = next_byte(c);
    value.first_operation = next_byte(c) % MAX(operation_count, 1);
    unsigned wanted = next_byte(c) % 17;
    value.operation_count = MIN(wanted, operation_count - value.first_operation);
    return value;
}

static void read_rule(struct cursor *c, struct unwind_rule *rule)
{
    memset(rule, 0, sizeof *rule);
    uint8_t flags = next_byte(c);
    rule->is_signal_frame = flags & 1;
    rule->source = flags / 2 % (RULE_GUESSED + 1);
    rule->hint = (struct record_hint){
        .caller_start = flags >> 3 & 1, .caller_return = flags >> 4 & 3, .record = flags >> 6};
    rule->operation_count = 1 + next_byte(c) % 16;
    for (unsigned i = 0; i < rule->operation_count; i++) {
        rule->operations[i].atom = next_byte(c);
        rule->operations[i].operand = read_operand(c);
        rule->operations[i].operand2 = read_operand(c);
    }
    rule->cfa = read_value(c, rule->operation_count);
    rule->return_address = read_value(c, rule->operation_count);
    rule->register_count = next_byte(c) % 4;
    for (unsigned i = 0; i < rule->register_count; i++) {
        rule->registers[i].number = next_byte(c);
        rule->registers[i].value = read_value(c, rule->operation_count);
    }
}

static struct word read_word(struct cursor *c)
{
    uint8_t byte = next_byte(c);
    uint32_t address = byte / 4 % ADDRESS_COUNT;
    const struct word kinds[] = {WORD_UNKNOWN,
                                 {address, address, true},
                                 WORD_NUMBER(STACK_BASE + byte / 4 * 4),
                                 WORD_NUMBER(byte / 4)};
    return kinds[byte % 4];
}

static void read_sample(struct cursor *c)
{
    static const struct arch *const arches[] = {&arch_x86_64, &arch_i386, &arch_arm64};
    static uint8_t raw[SLOT_COUNT * 8];
    sample.arch = arches[next_byte(c) % COUNT_OF(arches)];
    sample.word_bytes = sample.arch->word_bytes;
    sample.flags = WIRE_SAMPLE_STACK | WIRE_SAMPLE_USER_CHAIN | WIRE_SAMPLE_CHAIN_TAIL;
    sample.user_depth = next_byte(c) % 16;
    for (unsigned i = 0; i < sample.user_depth; i++)
        sample.user_chain[i] = next_byte(c) % ADDRESS_COUNT;
    sample.ip = next_byte(c) % ADDRESS_COUNT;
    sample.sp = STACK_BASE + next_byte(c) % 8;
    sample.copy_bytes = next_byte(c) % sizeof raw;
    sample.raw = next_byte(c) & 1 ? raw + sizeof raw - sample.copy_bytes : NULL;
    sample.word_count = SLOT_COUNT;
    for (unsigned slot = 0; slot < SLOT_COUNT; slot++) {
        sample.index_of_slot[slot] = sample.slot_of_index[slot] = (uint16_t)slot;
        sample.words[slot] = read_word(c);
    }
    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        sample.registers[i] = read_word(c);
}

static void read_runtime_stack(struct cursor *c)
{
    uint8_t head = next_byte(c);
    sample.is_runtime_cut = head & 1;
    sample.runtime_depth = 1 + head / 2 % 32;
    for (unsigned i = 0; i < sample.runtime_depth; i++) {
        uint8_t byte = next_byte(c);
        sample.runtime_stack[i] = (struct runtime_item){STACK_BASE - 8 + byte / 4 * 4,
                                                        byte / 4 % ADDRESS_COUNT, byte % 4};
    }
}

/* Checks that each group has a place, that they are in order, and that none is outside the root. */
static void place_runtime_stack(struct rule_cache *cache, struct trace *trace, bool is_in_libc)
{
    struct binary_ref binary = {.name = is_in_libc ? "libc.so.6" : "program"};
    struct sample_batch batch = {.binaries = {.items = &binary, .count = 1}};
    ARRAY_EACH (frame, trace->frames) {
        ARRAY_PUSH(trace->locations, (uint32_t)batch.locations.count);
        ARRAY_PUSH(batch.locations, (struct location){frame->address, 0, frame->is_return});
    }
    SCOPED(placement) placement = {0};
    runtime_frames_place(&placement, cache, &batch, &sample, trace);
    struct frame_group last = {0};
    ARRAY_EACH (group, placement.groups) {
        if (group->place < last.place || group->end <= last.end)
            abort();
        last = *group;
    }
    if (last.end != sample.runtime_depth ||
        last.place > trace->frames.count - (trace->ending == ENDING_COMPLETE))
        abort();
    ARRAY_FREE(batch.locations);
    ARRAY_FREE(trace->locations);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct binary_snapshot binary = {.version = 1};
    struct cursor c = cursor_over(data, size);
    struct location addresses[ADDRESS_COUNT];
    struct sampled_event event = {.method = WIRE_METHOD_DWARF,
                                  .flags = next_byte(&c) & WIRE_EVENT_PRECISE};
    bool is_in_libc = next_byte(&c) & 1;
    read_runtime_stack(&c);
    read_sample(&c);
    for (unsigned i = 0; i < ADDRESS_COUNT; i++) {
        uint8_t bits = next_byte(&c);
        addresses[i] = (struct location){i};
        sites[i] = (struct code_site){.rule = bits & 1 ? -1 : (int32_t)i,
                                      .follows_call = (bits >> 1) % 3,
                                      .function_start = bits >> 3 & 3,
                                      .call_target = bits >> 5 & 3};
        read_rule(&c, &rules[i]);
    }
    struct rule_cache cache = {.max_bytes = MIB};
    struct trace trace = {0};
    rule_cache_begin(&cache, &binary, addresses, ADDRESS_COUNT);
    callchain_merge(&cache, &event, &sample, &trace);
    if (trace.frames.count == 0 || trace.ending >= ENDING_COUNT)
        abort();
    place_runtime_stack(&cache, &trace, is_in_libc);
    ARRAY_FREE(trace.frames);
    rule_cache_deinit(&cache);
    return 0;
}
